import assert from 'node:assert/strict';
import { test } from 'node:test';
import { feed } from './feed.js';

test('the parsers take a million malformed inputs', async () => {
  const { counts } = await feed({ seed: 1, inputs: 1_000_000 });
  assert.equal(
    counts.reduce((sum, { accepted, refused }) => sum + accepted + refused, 0),
    1_000_000,
  );
});
