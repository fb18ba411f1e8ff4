// The inside of a `SeedThread`. It answers each seed with its outcome, after its trace if that is wanted.
import { format, inspect } from 'node:util';
import { parentPort, workerData } from 'node:worker_threads';
import { Simulation } from './simulation.js';

const { verbose, reachedMs } = workerData;
let simulation;
// Small buffers are then cut from a few large ones, which spares the collector.
Buffer.poolSize = 256 << 10;

function onTrace(atMs, who, what, details) {
  reachedMs[0] = atMs;
  if (verbose) parentPort.postMessage(format(atMs.toFixed(2), who, what, details === what ? '' : details));
}

process.on('unhandledRejection', (error) => simulation.fail(error));
parentPort.on('message', async (seed) => {
  reachedMs[0] = 0;
  simulation = new Simulation(seed, onTrace);
  const outcome = await simulation.run().then(
    (digest) => ({ digest }),
    (error) => ({ failure: inspect(error), atMs: simulation.scheduler.nowMs }),
  );
  parentPort.postMessage({ ...outcome, counts: simulation.counts });
});
