import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { checkStore } from '../support/invariants.js';
import { handleOf, ok } from '../support/nfs.js';
import { requireTool } from '../support/system.js';
import { bootGuest, folderWithTree, HOST } from './guest.js';

const MIB = 1 << 20;

test("Linux's NBD client fills ext4 on a file export, and finds it clean through another node", async (t) => {
  requireTool('nbd-client', "Debian's nbd-client");
  const { addNode, raw } = await startCluster(t, { nodes: 0 });
  const exporting = (port) => [
    '--nbd-listen',
    `${HOST}:${port}`,
    '--nbd-export',
    'vm=/vm.img',
    '--nbd-allow',
    '192.0.2.0/24',
  ];
  const [a, b] = await Promise.all([addNode('a', exporting(10809)), addNode('b', exporting(10810))]);
  const image = await handleOf(a.nfs.create(await handleOf(a.nfs.mount()), 'vm.img'));
  await ok(a.nfs.setattr(image, { size: 64 * MIB }));
  const guest = bootGuest(
    t,
    await folderWithTree(t),
    `modprobe -a nbd crc32c_generic ext4
    mkdir /run/disk
    nbd-client ${HOST} 10809 /dev/nbd0 -name vm -connections 2
    mkfs.ext4 -q /dev/nbd0
    mount /dev/nbd0 /run/disk
    tar -xf tree.tar -C /run/disk
    { yes filler || true; } | { ! cat >/run/disk/filler; } 2>&1 | grep 'No space left'
    sha256sum /run/disk/filler >filler.sum
    umount /run/disk
    nbd-client -d /dev/nbd0
    tell filled; await killed

    nbd-client ${HOST} 10810 /dev/nbd1 -name vm
    e2fsck -fn /dev/nbd1
    mount /dev/nbd1 /run/disk
    (cd /run/disk && sha256sum --quiet -c /host/sums /host/filler.sum)
    rm /run/disk/filler
    sync
    fstrim /run/disk
    umount /run/disk
    e2fsck -fn /dev/nbd1
    nbd-client -d /dev/nbd1`,
  );
  const usedBytes = async () => (await ok(b.nfs.getattr(image))).attr.used;
  await guest.await('filled');
  const whenFull = await usedBytes();
  await a.process.stop('SIGKILL');
  guest.tell('killed');
  await guest.finished();
  assert(whenFull > 48 * MIB && (await usedBytes()) < whenFull - 32 * MIB, 'fstrim gives the blocks back');
  checkStore(await raw.all());
});
