import assert from 'node:assert/strict';
import { test } from 'node:test';
import { FileLocks } from '#etcfs/nlm/file-locks.js';
import { Recovery } from '#etcfs/nlm/recovery.js';
import { startFilesystem } from '../support/in-process.js';
import { eventually, inParallel, wholeFile } from '../support/system.js';

const node = await (await startFilesystem(wholeFile())).addNode();
const caller = { assertCurrent() {} };
const asker = (ino, client, rest) => ({ caller, ino, owner: { client, name: 'n', handle: '', svid: 1, ...rest } });
const bytes = (start, end = start + 1) => ({ start: BigInt(start), end: BigInt(end), exclusive: false });

test('locks are bounded for each file, for each client and in all, and giving up makes room', async () => {
  const locks = new FileLocks(node.store, { file: 2, client: 3, all: 4 });
  const lock = (ino, client, ...span) =>
    locks.lock(asker(ino, client), bytes(...span), 1).catch(({ message }) => message);
  assert.deepEqual(
    [await lock(2, 'a', 0, 9), await lock(2, 'a', 20), await lock(2, 'a', 21)],
    Array(3).fill('granted'),
  );
  assert.match(await lock(2, 'b', 30), /2 locks \(file\)/);
  await assert.rejects(locks.unlock(asker(2, 'a'), bytes(4)), /\(file\)/);
  assert.equal(await lock(3, 'a', 0), 'granted');
  assert.match(await lock(4, 'a', 0), /3 locks \(client\)/);
  assert.equal(await lock(4, 'b', 0), 'granted');
  assert.match(await lock(5, 'c', 0), /4 locks \(all\)/);
  await locks.unlock(asker(2, 'a'), bytes(0, 9));
  assert.equal(await lock(5, 'c', 0), 'granted');
  assert.deepEqual([await locks.free(() => true), locks.index.inos], [4, []]);
});

test('a client with more owners on a file than one transaction holds is freed whole', async () => {
  const locks = new FileLocks(node.store);
  await inParallel(300, 8, (svid) => locks.lock(asker(2, 'a', { svid }), bytes(0), 1));
  assert.deepEqual([await locks.free(() => true), locks.index.inos], [300, []]);
});

test("each host's loopback is its own client, whose locks go when that host has rebooted", async () => {
  const locks = new FileLocks(node.store);
  const ino = await node.create('file');
  const hosts = [
    { machine: 'here', boot: 'old' },
    { machine: 'here', boot: 'new' },
    { machine: 'there', boot: 'other' },
  ];
  for (const host of hosts) await locks.lock(asker(ino, '127.0.0.1', { host }), bytes(0), 1);
  const boots = () => [...locks.index.file(ino).holdings.values()].map(({ owner }) => owner.host.boot).join();
  const recovery = new Recovery(node.lifetime, locks, hosts[1]);
  recovery.tend().catch(() => {});
  await eventually('the old boot to go', () => boots() === 'new,other');
  await recovery.rebooted('127.0.0.1', 'n', 3);
  assert.equal(boots(), 'other');
});
