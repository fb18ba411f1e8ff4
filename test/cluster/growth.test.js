import assert from 'node:assert/strict';
import { test } from 'node:test';
import { growTo } from '#etcfs/cluster/growth.js';
import { localRoute } from '#etcfs/cluster/route.js';
import { ctlFor } from '../support/etcfsctl.js';
import { startFilesystem } from '../support/in-process.js';
import { eventually } from '../support/system.js';

const MIB = 1 << 20;

test('a node whose host has not seen the larger device stays within what it sees', async (t) => {
  const { server, raw, file, addNode } = await startFilesystem(t, { deviceBytes: 3 * MIB, arenaBytes: 2 * MIB });
  await file.file.truncate(8 * MIB);
  let [hostBytes, furthest] = [3 * MIB, 0];
  const device = {
    sizeBytes: hostBytes,
    remeasure: async () => void (device.sizeBytes = hostBytes),
    read: (...args) => file.read(...args),
    write: (offset, data) => ((furthest = Math.max(furthest, offset + data.length)), file.write(offset, data)),
    flush: () => file.flush(),
  };
  const [lagging, peer] = [await addNode('a', { route: localRoute(device) }), await addNode('b')];
  assert.match(
    await ctlFor(t, server).refusal('grow'),
    /^node a sees 3145728 bytes of the device, and others see more/,
  );

  // As if it had joined just after the others had measured.
  await growTo(peer.store, 8 * MIB);
  const ino = await lagging.create('f');
  const write = (index) =>
    lagging.write(ino, index * MIB, Buffer.alloc(MIB)).then(
      () => 'OK',
      ({ errno }) => errno,
    );
  assert.deepEqual([await write(0), await write(1), await write(2)], ['OK', 'OK', 'ENOSPC']);
  assert(furthest <= 3 * MIB);

  hostBytes = 8 * MIB;
  for (let index = 2; index < 7; index++) assert.equal(await write(index), 'OK');
  await eventually('the free space', async () => (await peer.fs.capacity()).freeBytes === MIB - 4096);
  assert.equal((await raw.keys('arena:a/')).length, 4);
});
