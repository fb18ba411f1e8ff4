import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readSpans } from '#etcfs/storage/read-spans.js';
import { seeded } from '../support/seeded.js';

const random = seeded(11);
const contents = random.bytes(4096);

/** Its reads end in any order. */
function diskThatCounts() {
  const reads = [];
  async function read(offset, target) {
    reads.push([offset, target.length]);
    for (let turns = random.below(4); turns > 0; turns--) await undefined;
    contents.copy(target, 0, offset);
  }
  return { reads, read };
}

test('an extent with overwrites and holes in it is read in one transfer, beside one for each overwrite', async () => {
  const disk = diskThatCounts();
  const spans = [
    { offset: 0, diskOffset: 1000, length: 40 },
    { offset: 40, diskOffset: 3000, length: 10 },
    { offset: 60, diskOffset: 1060, length: 40 },
  ];
  await readSpans(disk, spans, 0, Buffer.alloc(100));
  assert.deepEqual(disk.reads, [
    [1000, 100],
    [3000, 10],
  ]);
});

test('whatever the spans, the result has their bytes and zeros, and nothing that lay between them', async () => {
  for (let round = 0; round < 2000; round++) {
    const [start, length] = [random.below(100), random.below(300)];
    const [spans, expected] = [[], Buffer.alloc(length)];
    for (let at = 0, size; (size = Math.min(1 + random.below(40), length - at)) > 0; at += size) {
      if (random.chance(0.2)) continue;
      const diskOffset = at + random.pick([0, 0, 0, 1000, random.below(3000)]);
      spans.push({ offset: start + at, diskOffset, length: size });
      contents.copy(expected, at, diskOffset, diskOffset + size);
    }
    const target = Buffer.alloc(length, 'old');
    await readSpans(diskThatCounts(), spans, start, target);
    assert.deepEqual(target, expected);
  }
});
