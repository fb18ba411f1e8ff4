import { setImmediate as microtasksDone } from 'node:timers/promises';

/** Something whose events can be held back or dropped together: one process of a node, or the world outside. */
export class Actor {
  paused = false;
  dead = false;
  held = [];
}

/** Simulated time. Events run one at a time, in an order that depends on nothing but the seed. */
export class Scheduler {
  nowMs = 0;
  world = new Actor();
  #heap = [];
  #count = 0;

  /** Returns a function that cancels the event. */
  after(delayMs, callback, actor = this.world) {
    const event = { atMs: this.nowMs + delayMs, order: this.#count++, callback, actor };
    this.#push(event);
    return () => (event.callback = undefined);
  }

  sleep(delayMs, actor) {
    return new Promise((resolve) => this.after(delayMs, resolve, actor));
  }

  /** A thawed process takes what piled up in any order, but for that within a channel. */
  resume(actor, jitter) {
    actor.paused = false;
    for (const event of actor.held.splice(0)) this.#push(Object.assign(event, { atMs: this.nowMs + jitter() }));
  }

  /** Makes a function that delivers callbacks to `actor` in the order given, as a TCP stream does. */
  channel(actor, delay) {
    const queue = [];
    return (callback) => {
      queue.push(callback);
      this.after(delay(), () => queue.shift()(), actor);
    };
  }

  /** Runs events until `work` settles, and returns its result. */
  async run(work, limitMs = Infinity) {
    let settled = false;
    const settle = () => (settled = true);
    work.then(settle, settle);
    for (await microtasksDone(); !settled;) {
      const event = this.#pop();
      if (!event || event.atMs > limitMs) throw new Error('the run did not converge');
      if (!event.callback || event.actor.dead) continue;
      this.nowMs = event.atMs;
      if (event.actor.paused) {
        event.actor.held.push(event);
        continue;
      }
      event.callback();
      await microtasksDone();
    }
    return work;
  }

  #before(a, b) {
    const [x, y] = [this.#heap[a], this.#heap[b]];
    return x.atMs < y.atMs || (x.atMs === y.atMs && x.order < y.order);
  }

  #swap(a, b) {
    [this.#heap[a], this.#heap[b]] = [this.#heap[b], this.#heap[a]];
  }

  #push(event) {
    for (let at = this.#heap.push(event) - 1, parent; at > 0 && this.#before(at, (parent = (at - 1) >> 1)); at = parent)
      this.#swap(at, parent);
  }

  #pop() {
    const heap = this.#heap;
    if (heap.length > 1) this.#swap(0, heap.length - 1);
    const first = heap.pop();
    for (let at = 0, child = 1; child < heap.length; at = child, child = 2 * at + 1) {
      if (child + 1 < heap.length && this.#before(child + 1, child)) child++;
      if (!this.#before(child, at)) break;
      this.#swap(at, child);
    }
    return first;
  }
}
