// Measures what files, directories and extents take of etcd's database: node test/bench/etcd-size.js
import { startCluster } from '../support/cluster.js';
import { handleOf, ok } from '../support/nfs.js';
import { inParallel, withCleanup } from '../support/system.js';

const COUNT = 10_000;
const IN_FLIGHT = 64;
const PER_PARENT = 1000;
const NAME_BYTES = 20;
const PATIENT = { deadline: Infinity };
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

/** Without history, and without the records of requests, which hang on leases. */
async function bytesAtRest(etcd) {
  const { kv, leaseClient } = etcd.raw.client;
  for (const { ID } of (await leaseClient.leaseLeases()).leases) await leaseClient.leaseRevoke({ ID }, PATIENT);
  await kv.compact({ revision: await etcd.raw.revision(), physical: true }, PATIENT);
  // etcd counts the pages that a compaction freed only after later transactions.
  const [member] = etcd.members;
  await member.process.stop();
  member.start();
  await etcd.ready();
  return usedBytes(etcd);
}

async function measure(t, { makeParent = 'mkdir', add }) {
  const { etcd, addNode } = await startCluster(t, { nodes: 0, size: '1G' });
  const emptyBytes = await usedBytes(etcd);
  const { nfs, process: node } = await addNode('node1');
  const root = await handleOf(nfs.mount());
  const parents = await inParallel(COUNT / PER_PARENT, 1, (index) => handleOf(nfs[makeParent](root, nameOf(index))));
  await inParallel(COUNT, IN_FLIGHT, (index) => add(nfs, parents[index % parents.length], index));
  const freshBytes = await usedBytes(etcd);
  await node.stop();
  return [(await bytesAtRest(etcd)) - emptyBytes, freshBytes - emptyBytes];
}

console.log('| Bytes for | At rest | Just written |\n|---|--:|--:|');
for (const [name, kind] of Object.entries(KINDS)) {
  const totals = await withCleanup((t) => measure(t, kind));
  console.log(`| ${name} | ${totals.map((bytes) => Math.round(bytes / COUNT)).join(' | ')} |`);
}
