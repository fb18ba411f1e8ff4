// Three nodes on three etcd members create in one directory, with and without read leases, and then one is killed:
// node test/bench/three-nodes.js
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import * as bench from '../support/bench.js';
import { startCluster } from '../support/cluster.js';
import { startEtcd } from '../support/etcd.js';
import { LeanNfs } from '../support/lean-nfs.js';
import { scrape } from '../support/metrics.js';
import { handleOf } from '../support/nfs.js';
import { inParallel, withCleanup } from '../support/system.js';

const { atMost, latenciesDuring, median, shown, worst } = bench;
/** `killSeconds` outlasts the default lease, so that it takes in the fence. */
const { rounds, seconds, killSeconds } = bench.flags({ rounds: 3, seconds: 4, killSeconds: 14 });
const SETTINGS = { 'Default options': [], 'No read lease': ['--read-lease', '0'] };
/** The tests' shorter timeouts could start an election under this load. */
const ETCD_DEFAULTS = ['--heartbeat-interval=100', '--election-timeout=1000'];
const IN_FLIGHT = 64;
const TRICKLE_EVERY_MS = 20;
const BLOCK = Buffer.alloc(bench.BLOCK_BYTES, 1);
const REFUSAL = /^commit:[^/]+\/\d+\/\d+$/;
const RETRIES = 'retries';
/** With the retries, these take in races that no request is retried for: for inode numbers, or to delete a reader's key. */
const REFUSALS = 'refused plans';
const METRICS = ['--metrics-addr', '127.0.0.1:0'];

const sum = (values) => values.reduce((a, b) => a + b, 0);
const briefly = () => sleep((seconds * 1000) / 4);

/** A cluster with a client on each node, each with a file of its own, and warmed up. */
async function start(t, args) {
  const etcd = await startEtcd(t, { size: 3, args: ETCD_DEFAULTS });
  const { nodes, nfs, root, raw } = await startCluster(t, {
    etcd,
    nodes: 3,
    args: [...args, ...METRICS],
    ...bench.deviceFor(0),
  });
  const shared = await handleOf(nfs.mkdir(root, 'shared'));
  const made = new Map();
  const users = await inParallel(nodes.length, 1, async (index) => {
    const { id, port, process } = nodes[index];
    const client = await LeanNfs.open(port);
    const { handle, ino } = await client.create(root, id);
    let count = 0;
    return {
      id,
      process,
      getattr: async () => assert.equal(await client.getattr(handle), ino),
      write: () => client.write(handle, 0, BLOCK),
      async create() {
        const name = `${id}-${count++}`;
        made.set(name, (await client.create(shared, name)).ino);
      },
    };
  });
  await Promise.all(users.map(({ getattr, write, create }) => latenciesDuring(briefly, [getattr, write, create], 8)));
  async function checkNames() {
    const listed = new Map((await nfs.list(shared, { count: 65_536 })).map(({ name, ino }) => [name, ino]));
    for (const [name, ino] of made) assert.equal(listed.get(name), ino, name);
  }
  const retries = async () => sum((await Promise.all(nodes.map(scrape))).map((all) => all.etcfs_change_retries_total));
  return { raw, users, checkNames, retries };
}

/** Each refused plan puts a key once, so their versions count them. */
async function refusals(raw) {
  const { kvs } = await raw.client.getAll().prefix('commit:').exec();
  return sum(kvs.filter(({ key }) => REFUSAL.test(key)).map(({ version }) => Number(version)));
}

/** Sends a GETATTR now and then while `work` runs, and returns their latencies. */
async function trickle(work, { getattr }) {
  const callsAndPausesMs = await latenciesDuring(work, [getattr, () => sleep(TRICKLE_EVERY_MS)]);
  return callsAndPausesMs.filter((_, index) => index % 2 === 0);
}

async function oneAtATime({ users: [first, ...others] }) {
  const figures = {};
  async function measure() {
    for (const [name, call] of Object.entries({ GETATTR: first.getattr, WRITE: first.write, CREATE: first.create }))
      figures[`a lone ${name} (ms)`] = median(await latenciesDuring(briefly, [call]));
  }
  const measured = measure();
  await Promise.all(others.map((user) => trickle(() => measured, user)));
  return figures;
}

async function allAtOnce({ raw, users, retries }) {
  const before = await refusals(raw);
  const rates = await Promise.all(users.map(({ create }) => bench.rateOf(seconds, IN_FLIGHT, create)));
  return {
    ...Object.fromEntries(users.map(({ id }, index) => [`creates a second on ${id}`, rates[index]])),
    'creates a second in all': sum(rates),
    [RETRIES]: await retries(),
    [REFUSALS]: (await refusals(raw)) - before,
  };
}

async function round(t, args) {
  const cluster = await start(t, args);
  const figures = { ...(await oneAtATime(cluster)), ...(await allAtOnce(cluster)) };
  await cluster.checkNames();
  return figures;
}

/** Each runs its load on the three nodes while `work` does, and gives the latencies of each. */
const LOADS = {
  'One call in flight': (work, [a, b, c]) => [
    latenciesDuring(work, [a.getattr, a.write, a.create]),
    trickle(work, b),
    trickle(work, c),
  ],
  [`${IN_FLIGHT} creates in flight`]: (work, users) =>
    users.map(({ create }) => latenciesDuring(work, [create], IN_FLIGHT)),
};

async function kill(t, name, report) {
  const { raw, users, checkNames } = await start(t, []);
  const victim = users[2];
  async function worstOfOthers(working) {
    const [a, b, c] = LOADS[name](() => working, users);
    const cutOff = c.catch((error) => assert.equal(error.message, 'the connection closed'));
    return worst((await Promise.all([a, b, cutOff])).slice(0, 2).flat());
  }
  report(`${name}: worst on a and b, with c alive (ms)`, await worstOfOthers(sleep(seconds * 1000)));
  const killing = briefly()
    .then(() => victim.process.stop('SIGKILL'))
    .then(() => sleep(killSeconds * 1000));
  report(`${name}: worst on a and b, as c is killed (ms)`, await worstOfOthers(killing), atMost(250));
  if (!(await raw.get(`fence_done:${victim.id}`))) console.log('  that ended before the fence');
  await checkNames();
}

await bench.benchmark(async (_, report) => {
  const results = Object.fromEntries(Object.keys(SETTINGS).map((setting) => [setting, []]));
  for (let index = 0; index < rounds; index++) {
    for (const [setting, args] of Object.entries(SETTINGS)) {
      const figures = await withCleanup((t) => round(t, args));
      results[setting].push(figures);
      const line = Object.entries(figures).map(([name, value]) => `${name} ${shown(value)}`);
      console.log(`  ${setting}: ${line.join(', ')}`);
    }
  }
  const [leased, unleased] = Object.values(results);
  for (const name of Object.keys(leased[0])) {
    for (const [setting, all] of Object.entries(results)) {
      const values = all.map((figures) => figures[name]);
      if (name === RETRIES) report(`${setting}: retries in all rounds`, sum(values), atMost(0));
      else if (name === REFUSALS) report(`${setting}: ${name} in all rounds`, sum(values));
      else report(`${setting}: ${name}`, median(values));
    }
    if (!/lone|in all/.test(name)) continue;
    const ratios = leased.map((figures, index) => figures[name] / unleased[index][name]);
    report(`With a read lease over without: ${name.replace(' (ms)', '')}`, median(ratios));
  }
  for (const name of Object.keys(LOADS)) await withCleanup((t) => kill(t, name, report));
});
