// Runs the simulator: node test/sim/run.js [--first 1] [--seeds 300] [--verbose]
import { parseArgs } from 'node:util';
import { COUNTERS, Simulation } from './simulation.js';

/** Fewer seeds may miss a rare fault by chance. */
const SEEDS_THAT_SEE_ALL = 100;

const { values } = parseArgs({
  options: {
    first: { type: 'string', default: '1' },
    seeds: { type: 'string', default: '300' },
    verbose: { type: 'boolean' },
  },
});
const [first, seeds] = [Number(values.first), Number(values.seeds)];
if (!(Number.isInteger(first) && Number.isInteger(seeds) && seeds > 0))
  throw new Error('--first and --seeds take whole numbers');

const totals = new Map(COUNTERS.map((counter) => [counter, 0]));
let simulation, digest;
process.on('unhandledRejection', (error) => simulation.fail(error));

for (let seed = first; seed < first + seeds; seed++) {
  simulation = new Simulation(seed, values);
  try {
    digest = await simulation.run();
  } catch (error) {
    console.error(`seed ${seed} failed at ${simulation.scheduler.nowMs.toFixed(2)} ms:`, error);
    console.error(`To replay it: node test/sim/run.js --first ${seed} --seeds 1 --verbose`);
    process.exit(1);
  }
  for (const [counter, count] of simulation.counts) totals.set(counter, totals.get(counter) + count);
}

for (const [counter, count] of totals) console.log(String(count).padStart(9), counter);
console.log(`${seeds} seeds clean; the last one's digest is ${digest}`);
const unseen = COUNTERS.filter((counter) => totals.get(counter) === 0);
if (seeds >= SEEDS_THAT_SEE_ALL && unseen.length > 0) {
  console.error(`The run proves too little. It never saw: ${unseen.join(', ')}`);
  process.exitCode = 1;
}
