// The thread of `feed.js` in which the parsers run.
import assert from 'node:assert/strict';
import { setImmediate } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';
import { seeded } from '../support/seeded.js';
import { mutate } from './mutate.js';

const { module, seed, first, inputs, progress, caps } = workerData;
const { PARSERS } = await import(module);
const LOOK_EVERY = 64;
// Most inputs end in an error, whose stack costs more than the parsing. A replay of one input has it.
if (inputs > 1) Error.stackTraceLimit = 0;

/** Memory that is never touched is not resident, so only the request for it shows. */
let largestBytes = 0;
for (const name of ['alloc', 'allocUnsafe', 'allocUnsafeSlow']) {
  const real = Buffer[name];
  Buffer[name] = (size, ...rest) => {
    largestBytes = Math.max(largestBytes, size);
    return real(size, ...rest);
  };
}

async function accepts({ errors }, feed, bytes, random) {
  try {
    return (await feed(bytes, random)) !== false;
  } catch (error) {
    if (errors.some((declared) => error instanceof declared)) return false;
    throw error;
  }
}

for (const parser of PARSERS) {
  for (const [index, [sample, feed]] of parser.cases.entries())
    assert(await accepts(parser, feed, Buffer.from(sample), seeded(0)), `${parser.name} refuses sample ${index}`);
}

const counts = PARSERS.map(({ name, isAlwaysRefused = false }) => ({ name, isAlwaysRefused, accepted: 0, refused: 0 }));
parentPort.postMessage({ names: PARSERS.map(({ name }) => name) });
for (let input = first; input < first + inputs; input++) {
  Atomics.store(progress, 0, input);
  const random = seeded(Math.imul(seed, 0x9e3779b1) + input);
  const parser = PARSERS[input % PARSERS.length];
  const [sample, feed] = random.pick(parser.cases);
  largestBytes = 0;
  const isAccepted = await accepts(parser, feed, mutate(sample, random), random);
  assert(!(isAccepted && parser.isAlwaysRefused), 'it took a forgery');
  assert(largestBytes <= (parser.bufferBytes ?? caps.bufferBytes), `it asked for a buffer of ${largestBytes} bytes`);
  counts[input % PARSERS.length][isAccepted ? 'accepted' : 'refused']++;
  // Rejections that nobody handles show only between turns of the event loop.
  if (input % LOOK_EVERY === 0) await setImmediate();
}
await setImmediate();
parentPort.postMessage({ counts });
