import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Allocator } from '#etcfs/cluster/allocator.js';
import { BlockBitmap } from '#etcfs/storage/block-bitmap.js';
import { startFilesystem } from '../support/in-process.js';
import { seeded } from '../support/seeded.js';

test('two files that are written in order side by side get few extents', async (t) => {
  const { addNode, raw } = await startFilesystem(t, { arenaBytes: 64 << 20 });
  const node = await addNode();
  const inos = [await node.create('a'), await node.create('b')];
  const piece = Buffer.alloc(64 << 10);
  for (let index = 0; index < 128; index++)
    await Promise.all(inos.map((ino) => node.write(ino, index * piece.length, piece, false)));
  for (const ino of inos) {
    await node.commit(ino);
    const { length } = await raw.keys(`extent:${ino}/`);
    assert(length <= 9, `${length} extents for 128 writes`);
  }
});

test('streams and lone writes get each block of the open arenas once, down to the last', () => {
  const random = seeded(3);
  for (let round = 0; round < 50; round++) {
    const allocator = new Allocator({ referenced: new BlockBitmap() });
    for (const first of [0, 500, 2000]) allocator.open({ first, count: 500 });
    const streams = [undefined, ...Array.from({ length: 3 }, () => ({ nextBlock: -1, blocks: 0 }))];
    const taken = new Set();
    while (taken.size < 1500) {
      const count = Math.min(1 + random.below(30), 1500 - taken.size);
      const runs = allocator.take(count, random.pick(streams));
      const blocks = runs.flatMap((run) => Array.from({ length: run.count }, (_, index) => run.first + index));
      assert.equal(blocks.length, count);
      assert(runs.every((run) => Math.floor(run.first / 500) === Math.floor((run.first + run.count - 1) / 500)));
      for (const block of blocks)
        assert(!taken.has(block) && taken.add(block) && [0, 1, 4].includes((block / 500) | 0));
    }
    assert.equal(allocator.take(1, streams[1]), undefined);
  }
});
