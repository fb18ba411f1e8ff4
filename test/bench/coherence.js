// The coherence test at length, on three real nodes: node test/bench/coherence.js
import { startCluster } from '../support/cluster.js';
import { checkCoherence } from '../support/coherence.js';
import { checkStore } from '../support/invariants.js';
import { withCleanup } from '../support/system.js';

const ROUNDS = 10_000;

await withCleanup(async (t) => {
  const cluster = await startCluster(t, { nodes: 3 });
  await checkCoherence(cluster, ROUNDS);
  checkStore(await cluster.raw.all());
  console.log(`${ROUNDS} rounds were coherent`);
});
