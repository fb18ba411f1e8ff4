import assert from 'node:assert/strict';
import { test } from 'node:test';
import { FramingError, RecordReader } from '#etcfs/rpc/record-marking.js';
import { xdr } from '../support/nfs.js';
import { seeded } from '../support/seeded.js';

test('records come out whole however they are fragmented and however the stream is cut', () => {
  const random = seeded(5);
  for (let round = 0; round < 200; round++) {
    const records = Array.from({ length: 5 }, () =>
      Array.from({ length: 1 + random.below(3) }, () => random.bytes(random.pick([0, 1, 4, 90]))),
    );
    const stream = xdr(
      records.map((fragments) =>
        fragments.map((bytes, index) => [bytes.length + (index === fragments.length - 1) * 2 ** 31, bytes]),
      ),
    );
    const reader = new RecordReader(270);
    const found = [];
    for (let at = 0; at < stream.length;) {
      reader.push(stream.subarray(at, (at += 1 + random.below(random.pick([3, 500])))));
      for (let record; (record = reader.next());) found.push(record);
    }
    assert.deepEqual(
      found,
      records.map((fragments) => Buffer.concat(fragments)),
    );
  }
});

test('a record past the limit is refused at its mark, also if it comes in fragments', () => {
  for (const stream of [xdr(2 ** 31 + 101), xdr(60, Buffer.alloc(60), 41), Buffer.alloc(4 * 5000)]) {
    const reader = new RecordReader(100);
    reader.push(stream);
    assert.throws(() => reader.next(), FramingError);
  }
});
