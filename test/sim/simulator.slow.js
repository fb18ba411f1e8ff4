import assert from 'node:assert/strict';
import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { repository, run, scratch } from '../support/system.js';

const simulate = (t, first, seeds, root = repository('')) =>
  run(t, process.execPath, [join(root, 'test/sim/run.js'), '--first', `${first}`, '--seeds', `${seeds}`]);

test('the first seeds keep every promise', async (t) => {
  const { status, stderr } = await simulate(t, 1, 6);
  assert.equal(status, 0, stderr);
});

test('a seed replays exactly, whatever ran before it', async (t) => {
  const digest = async (first, seeds) => /digest is (\w+)/.exec((await simulate(t, first, seeds)).stdout)[1];
  const [alone, afterAnother, other] = [await digest(2, 1), await digest(1, 2), await digest(1, 1)];
  assert.equal(alone, afterAnother);
  assert.notEqual(alone, other);
});

test('with the check after a read taken out of a copy, some seed reads a reused block', async (t) => {
  const copy = scratch(t);
  for (const path of ['dist', 'test', 'package.json']) cpSync(repository(path), join(copy, path), { recursive: true });
  symlinkSync(repository('node_modules'), join(copy, 'node_modules'));
  const reader = join(copy, 'dist/fs/file-reader.js');
  const [before, after, ...more] = readFileSync(reader, 'utf8').split('await this.stillHolds(ino, spans, offset, end)');
  assert(after !== undefined && more.length === 0, 'the check is no longer where this test looks for it');
  writeFileSync(reader, `${before}true${after}`);
  const { status, stderr } = await simulate(t, 20, 100, copy);
  assert.match(stderr, /foreign bytes/);
  const intact = await simulate(t, /^seed (\d+) failed/.exec(stderr)[1], 1);
  assert.deepEqual([status, intact.status], [1, 0]);
});
