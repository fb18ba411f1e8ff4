// Runs nfsload against one node and against Ganesha in turn, and prints the medians and their ratio.
//   test/tools/with-ganesha node test/bench/versus-ganesha.js
import assert from 'node:assert/strict';
import { buildNfsload, startCluster } from '../support/cluster.js';
import { run, withCleanup } from '../support/system.js';

const ROUNDS = 3;
const LEAST_CREATE_RATIO = 3;
const { GANESHA_NFS_PORT, GANESHA_MOUNT_PORT, GANESHA_EXPORT } = process.env;
assert(GANESHA_EXPORT, 'run this under test/tools/with-ganesha');

const median = (rounds, phase) => rounds.map((rates) => rates.get(phase)).sort((a, b) => a - b)[ROUNDS >> 1];

await withCleanup(async (t) => {
  const nfsload = await buildNfsload(t);
  async function measure(...args) {
    const { status, stdout, stderr } = await run(t, nfsload, args.map(String));
    assert.equal(status, 0, stderr);
    return new Map(
      stdout
        .trim()
        .split('\n')
        .map((line) => JSON.parse(line))
        .map(({ phase, rate }) => [phase, rate]),
    );
  }
  const [ours, theirs] = [[], []];
  while (ours.length < ROUNDS) {
    theirs.push(await measure(GANESHA_NFS_PORT, GANESHA_MOUNT_PORT, GANESHA_EXPORT));
    await withCleanup(async (round) => {
      const { node } = await startCluster(round, { size: '16G', arena: '1G' });
      ours.push(await measure(node.port, node.port, '/'));
    });
  }
  const ratio = (phase) => median(ours, phase) / median(theirs, phase);
  console.log('| Phase | EtcFS | Ganesha | Ratio |\n|---|---|---|---|');
  for (const phase of ours[0].keys())
    console.log(`| \`${phase}\` | ${median(ours, phase)} | ${median(theirs, phase)} | ${ratio(phase).toFixed(2)} |`);
  console.log(
    'create_64 in each round:',
    ours.map((rates, round) => `${rates.get('create_64')} against ${theirs[round].get('create_64')}`).join(', '),
  );
  assert(ratio('create_64') >= LEAST_CREATE_RATIO, `create_64 is below ${LEAST_CREATE_RATIO} times Ganesha's`);
});
