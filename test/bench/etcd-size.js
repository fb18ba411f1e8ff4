// Measures what files, directories and extents take of etcd's database and memory: node test/bench/etcd-size.js
import { readFileSync } from 'node:fs';
import { startCluster } from '../support/cluster.js';
import { handleOf, ok } from '../support/nfs.js';
import { inParallel, withCleanup } from '../support/system.js';

const COUNT = 50_000;
const IN_FLIGHT = 64;
const PER_PARENT = 1000;
const NAME_BYTES = 20;
const BLOCK = Buffer.alloc(4096, 1);

const nameOf = (index) => String(index).padStart(NAME_BYTES, 'n');

/** Each adds one item to a parent, which is a directory unless the kind makes its own. */
const KINDS = {
  'An empty file': { add: (nfs, parent, index) => ok(nfs.create(parent, nameOf(index))) },
  'A file of one extent': {
    add: async (nfs, parent, index) => ok(nfs.write(await handleOf(nfs.create(parent, nameOf(index))), 0, BLOCK)),
  },
  'A directory': { add: (nfs, parent, index) => ok(nfs.mkdir(parent, nameOf(index))) },
  'One more extent': {
    makeParent: 'create',
    add: (nfs, file, index) => ok(nfs.write(file, 2 * index * BLOCK.length, BLOCK)),
  },
};

const usedBytes = async ({ raw }) => Number((await raw.client.maintenance.status()).dbSizeInUse);

/** Without history and the records of requests, and with etcd restarted, so that its heap holds no garbage of the load. */
async function atRest(etcd) {
  const { client } = etcd.raw;
  const [member] = etcd.members;
  for (const { ID } of (await client.leaseClient.leaseLeases()).leases) await client.leaseClient.leaseRevoke({ ID });
  await client.kv.compact({ revision: await etcd.raw.revision(), physical: true }, { deadline: Infinity });
  await member.process.stop();
  member.start();
  await etcd.ready();
  const [, kib] = /RssAnon:\s*(\d+)/.exec(readFileSync(`/proc/${member.process.pid}/status`, 'latin1'));
  return { databaseBytes: await usedBytes(etcd), memoryBytes: kib * 1024 };
}

async function measure(t, { makeParent = 'mkdir', add }) {
  const { etcd, addNode } = await startCluster(t, { nodes: 0, size: '1G' });
  const empty = await atRest(etcd);
  const { nfs, process: node } = await addNode('node1');
  const root = await handleOf(nfs.mount());
  const parents = await inParallel(COUNT / PER_PARENT, 1, (index) => handleOf(nfs[makeParent](root, nameOf(index))));
  await inParallel(COUNT, IN_FLIGHT, (index) => add(nfs, parents[index % parents.length], index));
  const freshBytes = await usedBytes(etcd);
  await node.stop();
  const full = await atRest(etcd);
  return [
    full.databaseBytes - empty.databaseBytes,
    freshBytes - empty.databaseBytes,
    full.memoryBytes - empty.memoryBytes,
  ];
}

console.log("| Bytes for | Database, at rest | Database, just written | etcd's heap |\n|---|--:|--:|--:|");
for (const [name, kind] of Object.entries(KINDS)) {
  const totals = await withCleanup((t) => measure(t, kind));
  console.log(`| ${name} | ${totals.map((bytes) => Math.round(bytes / COUNT)).join(' | ')} |`);
}
