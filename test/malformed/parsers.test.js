import assert from 'node:assert/strict';
import { test } from 'node:test';
import { CAPS, feed } from './feed.js';

test('every parser takes some malformed inputs and refuses others, each in its own way', async () => {
  const { counts } = await feed({ seed: 2, inputs: 20_000 });
  for (const { name, isAlwaysRefused, accepted, refused } of counts)
    assert(refused > 0 && (accepted > 0 || isAlwaysRefused), name);
});

for (const [fault, complaint, caps] of [
  ['wrong error', /--first 0 --inputs 1: .*out of range/],
  ['lost rejection', /nobody handles this/],
  ['endless loop', /it hangs/, { stuckMs: 200 }],
  ['endless wait', /cannot come/],
  ['large buffer', /a buffer of 1073741824 bytes/],
  ['heap leak', /memory limit/, { heapBytes: 16 << 20 }],
  ['buffer leak', /too much memory/, { residentBytes: 256 << 20 }],
]) {
  test(`a parser is caught for its ${fault}`, () =>
    assert.rejects(
      feed({ seed: 1, inputs: 1000, module: `./faulty-parsers.js?fault=${fault}`, caps: { ...CAPS, ...caps } }),
      complaint,
    ));
}
