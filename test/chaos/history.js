import { appendFileSync, openSync } from 'node:fs';

/** Every call, fault and exit, one line of JSON each, and how often things happened. */
export class History {
  counts = new Map();
  #file;

  constructor(path) {
    this.#file = openSync(path, 'a');
  }

  record(event) {
    appendFileSync(this.#file, `${JSON.stringify({ time: new Date(), ...event })}\n`);
  }

  count(what, times = 1) {
    this.counts.set(what, (this.counts.get(what) ?? 0) + times);
  }
}
