import assert from 'node:assert/strict';
import { test } from 'node:test';
import { ETCFS } from '../support/cluster.js';
import { run } from '../support/system.js';

test('mount refuses to cover another mount', async (t) => {
  const { status, stderr } = await run(t, ETCFS, ['mount', '/proc']);
  assert.deepEqual([status, stderr], [1, 'etcfs: /proc already has another mount, of proc\n']);
});
