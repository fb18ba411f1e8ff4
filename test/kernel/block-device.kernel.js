import assert from 'node:assert/strict';
import { join } from 'node:path';
import { test } from 'node:test';
import { ETCFS, startCluster } from '../support/cluster.js';
import { startEtcd } from '../support/etcd.js';
import { handleOf, ok } from '../support/nfs.js';
import { seeded } from '../support/seeded.js';
import { cleanup, run, scratch } from '../support/system.js';
import { shell } from './guest.js';

async function loopDevice(t) {
  const image = join(scratch(t), 'image');
  const device = await shell(t, `truncate -s 100M ${image} && losetup --find --show --sector-size 4096 ${image}`);
  cleanup(t, () => shell(t, `losetup -d ${device}`));
  return device;
}

test('a block device needs no size, and two nodes share it', async (t) => {
  const { nodes, nfs, root } = await startCluster(t, { nodes: 2, device: await loopDevice(t) });
  assert.equal((await ok(nfs.fsstat(root))).totalBytes, 100 << 20);
  const [file, data] = [await handleOf(nfs.create(root, 'f')), seeded(9).bytes(100_001)];
  await ok(nfs.write(file, 0, data, { stable: false }));
  assert.deepEqual(await nodes[1].nfs.contents(file), data);
});

test('init refuses a disk that holds ext4, even by force while it is mounted, and by force leaves no signature', async (t) => {
  const [{ endpoints }, device, mountPoint] = [await startEtcd(t), await loopDevice(t), scratch(t)];
  const init = async (...args) =>
    (await run(t, ETCFS, ['init', '--etcd-endpoints', endpoints[0], '--block-device', device, ...args])).stderr;
  assert.match(await init('--size', '1G'), /less than --size/);
  assert.match(await init('--block-device', `${device}-typo`, '--size', '1G'), /there is no device/);
  await shell(
    t,
    `mkfs.ext4 -q ${device} && printf x | dd of=${device} bs=1 seek=$(((100 << 20) - 1)) status=none && mount ${device} ${mountPoint}`,
  );
  const [plain, forced] = [await init(), await init('--force')];
  await shell(t, `umount ${mountPoint}`);
  assert.match(plain, /holds data/);
  assert.match(forced, /it is mounted or in use/);
  assert.equal(await init('--force'), '');
  assert.equal(await shell(t, `wipefs ${device}; tail -c 1M ${device} | tr -d '\\0'`), '');
});
