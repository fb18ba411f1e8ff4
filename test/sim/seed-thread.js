import { setFlagsFromString } from 'node:v8';
import { Worker } from 'node:worker_threads';

/** Nearly all that a seed allocates dies young, if it is given the time. */
const YOUNG_HEAP_MB = 192;
// Collecting on several threads takes more CPU in all, which the other jobs need.
setFlagsFromString('--no-parallel-scavenge');

/** Runs seeds one at a time in a thread, which can be ended even while a seed spins. */
export class SeedThread {
  #worker;
  /** The simulated time of the thread's last traced event. */
  #reachedMs = new Float64Array(new SharedArrayBuffer(8));
  #settle;

  constructor({ timeoutSeconds, verbose }) {
    Object.assign(this, { timeoutSeconds, verbose });
  }

  /** Resolves to `{ counts, digest }`, or to `{ failure, atMs }`. */
  async run(seed) {
    const limit = setTimeout(
      () => this.#fail(`Error: it was still running after ${this.timeoutSeconds} s`),
      1000 * this.timeoutSeconds,
    );
    (this.#worker ??= this.#start()).postMessage(seed);
    const outcome = await new Promise((resolve) => (this.#settle = resolve));
    clearTimeout(limit);
    // What a failed seed left running must not be blamed on the next.
    if (outcome.failure) await this.end();
    return outcome;
  }

  async end() {
    await this.#worker?.terminate();
    this.#worker = undefined;
  }

  #start() {
    return new Worker(new URL('seed-worker.js', import.meta.url), {
      workerData: { verbose: this.verbose, reachedMs: this.#reachedMs },
      resourceLimits: { maxYoungGenerationSizeMb: YOUNG_HEAP_MB },
    })
      .on('message', (message) => (typeof message === 'string' ? console.log(message) : this.#settle(message)))
      .on('error', (error) => this.#fail(error.stack));
  }

  #fail(failure) {
    this.#settle({ failure, atMs: this.#reachedMs[0] });
  }
}
