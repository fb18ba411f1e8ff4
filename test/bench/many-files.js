// Fills one node with files, and compares its rates at a tenth of them and at all: node test/bench/many-files.js
// Every tenth run of names goes to one big directory, so both points see the same mix. --data writes to each file.
import assert from 'node:assert/strict';
import * as bench from '../support/bench.js';
import { startCluster } from '../support/cluster.js';
import { LeanNfs } from '../support/lean-nfs.js';
import { handleOf } from '../support/nfs.js';
import { seeded } from '../support/seeded.js';
import { inParallel } from '../support/system.js';

const { atLeast, BLOCK_BYTES, median, memoryOf, MIB, shown, timed, under } = bench;
const { files, perDirectory, seconds, data } = bench.flags({
  files: 1_000_000,
  perDirectory: 1000,
  seconds: 9,
  data: false,
});
const IN_FLIGHT = 64;
/** A slice is this many runs of `perDirectory` names. A rate is the median of some slices. */
const RUNS_PER_SLICE = 10;
const SLICES_PER_RATE = 9;
const SLICE = RUNS_PER_SLICE * perDirectory;
const BLOCK = Buffer.alloc(BLOCK_BYTES, 1);
assert(files % (10 * SLICE) === 0, `--files must be a multiple of ${10 * SLICE}`);

const random = seeded(1);
const inos = new Float64Array(files);
/** For each run. The first is the big one. */
const directories = [];
const nameOf = (index) => `file-${index}`;
const directoryOf = (index) => directories[Math.floor(index / perDirectory)];

async function lookUp(client, index) {
  assert.equal((await client.lookup(directoryOf(index), nameOf(index))).ino, inos[index]);
}

/** Returns the rate. */
async function createSlice({ nfs, root }, client) {
  const first = directories.length * perDirectory;
  const directoryFor = (run) =>
    (run === 0 && directories[0]) || handleOf(nfs.mkdir(root, `directory-${first / perDirectory + run}`));
  directories.push(...(await inParallel(RUNS_PER_SLICE, RUNS_PER_SLICE, directoryFor)));
  async function create(index) {
    const { handle, ino } = await client.create(directoryOf(index), nameOf(index));
    inos[index] = ino;
    if (data) await client.write(handle, 0, BLOCK);
  }
  return (SLICE * 1000) / (await timed(() => inParallel(SLICE, IN_FLIGHT, (offset) => create(first + offset))));
}

/** Every name of one small directory, then of another. */
function* walk(count) {
  for (;;) {
    const run = random.below(count / SLICE) * RUNS_PER_SLICE + 1 + random.below(RUNS_PER_SLICE - 1);
    for (let offset = 0; offset < perDirectory; offset++) yield run * perDirectory + offset;
  }
}

const lastCpuUs = [0, 0];

function cpuSinceLastUs({ node, etcd }) {
  return [node.process, etcd.members[0].process]
    .map(bench.cpuUsOf)
    .map((us, index) => -lastCpuUs[index] + (lastCpuUs[index] = us));
}

/** Adds files until there are `count`, and returns the rates there. */
async function ratesAt(count, cluster, client, report) {
  const createRates = [];
  for (let made = directories.length * perDirectory + SLICE; made <= count; made += SLICE) {
    createRates.push(await createSlice(cluster, client));
    if (made % (files / 10) > 0) continue;
    const { residentMib } = memoryOf(cluster.node.process);
    const [nodeUs, etcdUs] = cpuSinceLastUs(cluster).map((us) => shown(us / (files / 10)));
    const rate = shown(median(createRates.slice(-SLICES_PER_RATE)));
    console.log(
      `  ${shown(made)} files: ${rate} a second, ${shown(residentMib)} MiB; each took ${nodeUs} µs of the node and ${etcdUs} of etcd`,
    );
  }
  await bench.locksReturned(cluster.raw);

  const rates = { Creates: median(createRates.slice(-SLICES_PER_RATE)) };
  const walked = walk(count);
  const picks = {
    'Lookups of recent names': () => count - 1 - random.below(SLICE),
    'Lookups of any name': () => random.below(count),
    'Lookups of whole directories': () => walked.next().value,
  };
  for (const [name, pick] of Object.entries(picks)) {
    const slice = () => bench.rateOf(seconds / SLICES_PER_RATE, IN_FLIGHT, () => lookUp(client, pick()));
    rates[name] = median(await inParallel(SLICES_PER_RATE, 1, slice));
  }
  cpuSinceLastUs(cluster);
  for (const [name, rate] of Object.entries(rates)) report(`${name} a second, at ${shown(count)} files`, rate);
  return rates;
}

async function listBigDirectory({ nfs }, report) {
  let entries;
  const listMs = await timed(async () => (entries = await nfs.list(directories[0], { count: 65_536 })));
  const listed = new Map(entries.map(({ name, ino }) => [name, ino]));
  assert.equal(entries.length, files / RUNS_PER_SLICE);
  for (let index = 0; index < files; index++)
    if (directoryOf(index) === directories[0]) assert.equal(listed.get(nameOf(index)), inos[index]);
  report(`Listing ${shown(entries.length)} names (s)`, listMs / 1000);
}

/** Returns the new process's peak memory. A write needs the map of free space, which a lookup does not. */
async function restart({ node }, signal, report) {
  assert.equal(await node.process.stop(signal), signal === 'SIGTERM' ? 0 : signal);
  const startMs = performance.now();
  const elapsedSeconds = () => (performance.now() - startMs) / 1000;
  await node.start();
  const client = await LeanNfs.open(node.port);
  await lookUp(client, 0);
  report(`Start to first LOOKUP, after ${signal} (s)`, elapsedSeconds(), under(10));
  await client.write((await client.lookup(directoryOf(0), nameOf(0))).handle, 0, BLOCK);
  report(`Start to first WRITE, after ${signal} (s)`, elapsedSeconds());
  return memoryOf(node.process).peakMib;
}

await bench.benchmark(async (t, report) => {
  const cluster = await startCluster(t, bench.deviceFor(files * BLOCK_BYTES));
  const { node, etcd, raw } = cluster;
  const client = await LeanNfs.open(node.port);
  const early = await ratesAt(files / 10, cluster, client, report);
  const late = await ratesAt(files, cluster, client, report);
  for (const name of Object.keys(early)) report(`${name}, late over early`, late[name] / early[name], atLeast(0.75));
  await listBigDirectory(cluster, report);

  report("The node's peak memory (MiB)", memoryOf(node.process).peakMib, under(1024));
  const { dbSize, dbSizeInUse } = await raw.client.maintenance.status();
  report("etcd's database (MiB)", dbSize / MIB);
  report("etcd's database in use (MiB)", dbSizeInUse / MIB);
  report("etcd's resident memory (MiB)", memoryOf(etcd.members[0].process).residentMib);
  // The kill comes first, while the node has all that the filling left it with.
  const peaksMib = [await restart(cluster, 'SIGKILL', report), await restart(cluster, 'SIGTERM', report)];
  report("A restarted node's peak memory (MiB)", Math.max(...peaksMib), under(1024));
});
