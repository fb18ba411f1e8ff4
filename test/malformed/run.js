// Feeds seeded malformed inputs to every parser. Options: --seed N, --first N, --inputs N.
import { parseArgs } from 'node:util';
import { feed } from './feed.js';

const number = (value) => ({ type: 'string', default: `${value}` });
const { values } = parseArgs({ options: { seed: number(1), first: number(0), inputs: number(1_000_000) } });
const [seed, first, inputs] = [values.seed, values.first, values.inputs].map(Number);
if (![seed, first, inputs].every((value) => Number.isInteger(value) && value >= 0 && value < 2 ** 30)) {
  console.error('--seed, --first and --inputs take whole numbers below 2^30');
  process.exit(2);
}

const { counts, peakResidentBytes } = await feed({ seed, first, inputs });
const row = (name, ...numbers) => console.log(name.padEnd(24) + numbers.map((n) => `${n}`.padStart(10)).join(''));
const mib = (bytes) => `${Math.ceil(bytes / 2 ** 20)} MiB`;
const { user, system } = process.cpuUsage();
row('parser', 'accepted', 'refused');
for (const { name, accepted, refused } of counts) row(name, accepted, refused);
console.log(
  `${inputs} inputs of seed ${seed} in ${Math.round((user + system) / 1e6)} s of CPU. ` +
    `Resident at most ${mib(peakResidentBytes)}.`,
);
