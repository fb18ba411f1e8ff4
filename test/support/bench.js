// What the benchmarks share: flags, timing, and a report that judges figures against goals.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { eventually, inParallel, withCleanup } from './system.js';

export const BLOCK_BYTES = 4096;
export const MIB = 1 << 20;

/** Each default, a number or false, gives a flag: `perDirectory` is `--per-directory`. */
export function flags(defaults) {
  const flagOf = (name) => name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
  const options = Object.entries(defaults).map(([name, value]) => [
    flagOf(name),
    { type: value === false ? 'boolean' : 'string' },
  ]);
  const { values } = parseArgs({ options: Object.fromEntries(options) });
  const chosen = Object.entries(defaults).map(([name, value]) => {
    const given = values[flagOf(name)] ?? value;
    assert(value === false || Number(given) > 0, `--${flagOf(name)} takes a number above 0`);
    return [name, value === false ? given : Number(given)];
  });
  return Object.fromEntries(chosen);
}

/** Options for `startCluster`: arenas of the size that `etcfs init` gives, with room to spare beyond `dataBytes`. */
export const deviceFor = (dataBytes) => ({ arena: '1G', size: `${Math.ceil(dataBytes / (1024 * MIB)) + 8}G` });

export const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
export const worst = (values) => values.reduce((a, b) => Math.max(a, b));

/** In milliseconds. */
export async function timed(work) {
  const startMs = performance.now();
  await work();
  return performance.now() - startMs;
}

/** Keeps `width` of `call` in flight for `seconds`, and returns how many ended each second. */
export async function rateOf(seconds, width, call) {
  const endMs = performance.now() + seconds * 1000;
  let calls = 0;
  const elapsedMs = await timed(() =>
    inParallel(width, width, async () => {
      while (performance.now() < endMs) await call(calls++);
    }),
  );
  return (calls * 1000) / elapsedMs;
}

/** Has `width` loops make the `calls` in turn for as long as `work` takes, and returns each call's milliseconds. */
export async function latenciesDuring(work, calls, width = 1) {
  const latenciesMs = [];
  let isDone = false;
  const loops = inParallel(width, width, async () => {
    do for (const call of calls) latenciesMs.push(await timed(call));
    while (!isDone);
  });
  await Promise.all([loops, work().finally(() => (isDone = true))]);
  return latenciesMs;
}

/** A process's resident memory, now and at its peak. */
export function memoryOf({ pid }) {
  const status = readFileSync(`/proc/${pid}/status`, 'latin1');
  const mib = (field) => Number(new RegExp(`${field}:\\s+(\\d+) kB`).exec(status)[1]) / 1024;
  return { residentMib: mib('VmRSS'), peakMib: mib('VmHWM') };
}

/** The processor time of all its threads, which Linux counts in hundredths of a second. */
export function cpuUsOf({ pid }) {
  const [user, system] = readFileSync(`/proc/${pid}/stat`, 'latin1').split(' ').slice(13, 15).map(Number);
  return (user + system) * 10_000;
}

/** etcd visits every key to count them, which on a large prefix outlasts the usual deadline. */
export const countKeys = (raw, prefix) => raw.client.getAll().prefix(prefix).options({ deadline: Infinity }).count();

/** A node returns the locks of new files some seconds later, which would load whatever was measured next. */
export const locksReturned = (raw, kept = 0) =>
  eventually('the locks to go back', async () => (await countKeys(raw, 'lock:')) <= kept);

export const under = (limit) => ({ text: `under ${limit}`, isMet: (value) => value < limit });
export const atMost = (limit) => ({ text: `at most ${limit}`, isMet: (value) => value <= limit });
export const atLeast = (limit) => ({ text: `at least ${limit}`, isMet: (value) => value >= limit });

export const shown = (value) =>
  value.toLocaleString('en', value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

/** Runs `script(t, report)`. `report(name, value, goal)` prints a figure, and a missed goal fails the process. */
export async function benchmark(script) {
  const rows = [];
  function report(name, value, goal) {
    const isMissed = goal && !goal.isMet(value);
    if (isMissed) process.exitCode = 1;
    const verdict = goal ? `${goal.text}: ${isMissed ? 'MISSED' : 'met'}` : '';
    console.log(`${name}: ${shown(value)}${verdict && ` (${verdict})`}`);
    rows.push(`| ${name} | ${shown(value)} | ${verdict} |`);
  }
  try {
    await withCleanup((t) => script(t, report));
  } finally {
    console.log(['', '| Figure | Value | Goal |', '|---|--:|---|', ...rows].join('\n'));
  }
}
