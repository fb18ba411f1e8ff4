import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { checkCoherence } from '../support/coherence.js';
import { checkStore } from '../support/invariants.js';
import { handleOf, ok, statusOf } from '../support/nfs.js';
import { inParallel, wholeFile } from '../support/system.js';

const cluster = await startCluster(wholeFile(), { nodes: 3 });
const { nfs, root, raw } = cluster;
const clients = cluster.nodes.map((node) => node.nfs);
const [a, b, c] = clients;
const race = async (...calls) => (await Promise.all(calls.map(statusOf))).join(' ');

test('what one node has acknowledged, the next request to another sees', () => checkCoherence(cluster, 150));

test('of three nodes that create one name, one wins', async () => {
  await inParallel(120, 4, async (round) => {
    const statuses = await race(
      ...clients.map((client, index) =>
        client.create(root, `once${round}`, round % 2 ? { verifier: `client-${index}` } : {}),
      ),
    );
    assert.deepEqual(statuses.split(' ').sort(), ['EXIST', 'EXIST', 'OK']);
  });
});

test('crossed renames make no cycle', async () => {
  await inParallel(60, 4, async (round) => {
    const [x, y] = await Promise.all(['x', 'y'].map((name) => handleOf(nfs.mkdir(root, `${name}${round}`))));
    const [left, right] = await Promise.all([x, y].map((holder) => handleOf(nfs.mkdir(holder, 'top'))));
    const [inLeft, inRight] = await Promise.all([left, right].map((top) => handleOf(nfs.mkdir(top, 'inner'))));
    assert.match(
      await race(b.rename(x, 'top', inRight, 'moved'), c.rename(y, 'top', inLeft, 'moved')),
      /^(OK INVAL|INVAL OK)$/,
    );
  });
  checkStore(await raw.all());
});

test('no entry lands in a removed directory', async () => {
  await inParallel(120, 4, async (round) => {
    const directory = await handleOf(nfs.mkdir(root, `doomed${round}`));
    assert.match(
      await race(b.rmdir(root, `doomed${round}`), clients[round % 3].create(directory, 'f')),
      /^(OK STALE|NOTEMPTY OK)$/,
    );
  });
  checkStore(await raw.all());
});

test('two nodes that each remove one of two links leave no inode behind', async () => {
  await inParallel(40, 4, async (round) => {
    const file = await handleOf(nfs.create(root, `l${round}`));
    await ok(nfs.link(file, root, `m${round}`));
    assert.equal(await race(b.remove(root, `l${round}`), c.remove(root, `m${round}`)), 'OK OK');
    assert.equal(await statusOf(a.getattr(file)), 'STALE');
  });
});

test('nodes that write different parts of one block lose no bytes', async () => {
  const file = await handleOf(nfs.create(root, 'block'));
  const expected = Buffer.from(Array.from({ length: 600 }, (_, index) => 1 + (index % 255)));
  const verifiers = await inParallel(
    300,
    9,
    async (index) =>
      (
        await ok(
          clients[index % 3].write(file, 2 * index, expected.subarray(2 * index, 2 * index + 2), {
            stable: index % 2 === 0,
          }),
        )
      ).verifier,
  );
  assert.deepEqual(await nfs.contents(file), expected);
  assert.equal(new Set(verifiers).size, 3, 'each node has a verifier of its own');
});

test('a handle, a cookie and a retransmitted REMOVE or RENAME all work on another node', async () => {
  const directory = await handleOf(a.mkdir(root, 'failover'));
  await inParallel(50, 10, (index) => ok(a.create(directory, `f${index}`)));
  const all = await a.list(directory);
  assert.deepEqual(await b.list(directory, { cookie: all[19].cookie }), all.slice(20));
  for (const call of [
    (client) => client.withXid(1).remove(directory, 'f1'),
    (client) => client.withXid(2).rename(directory, 'f2', directory, 'g'),
  ]) {
    assert.equal(await race(call(a), call(b)), 'OK OK');
    assert.equal(await race(call(c)), 'OK');
  }
  assert.equal(await race(c.remove(directory, 'f1')), 'NOENT');
});
