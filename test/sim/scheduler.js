/** Node runs all microtasks between two immediates, so a turn of the event loop can serve many events. */
const EVENTS_PER_TURN = 256;

const isBefore = (a, b) => a.atMs < b.atMs || (a.atMs === b.atMs && a.order < b.order);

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
  run(work, limitMs = Infinity) {
    return new Promise((resolve, reject) => {
      let isOver = false;
      const end = (settle) => (value) => ((isOver = true), settle(value));
      work.then(end(resolve), end(reject));
      const step = () => {
        try {
          if (!isOver) this.#step(limitMs);
        } catch (error) {
          end(reject)(error);
        }
      };
      const turn = () => {
        if (isOver) return;
        for (let count = 0; count < EVENTS_PER_TURN; count++) setImmediate(step);
        setImmediate(turn);
      };
      turn();
    });
  }

  #step(limitMs) {
    for (;;) {
      const event = this.#pop();
      if (!event || event.atMs > limitMs) throw new Error('the run did not converge');
      if (!event.callback || event.actor.dead) continue;
      this.nowMs = event.atMs;
      if (!event.actor.paused) return event.callback();
      event.actor.held.push(event);
    }
  }

  #push(event) {
    const heap = this.#heap;
    let at = heap.length;
    for (let parent; at > 0 && isBefore(event, heap[(parent = (at - 1) >> 1)]); at = parent) heap[at] = heap[parent];
    heap[at] = event;
  }

  #pop() {
    const heap = this.#heap;
    const first = heap[0];
    const last = heap.pop();
    let at = 0;
    for (let child = 1; child < heap.length; at = child, child = 2 * at + 1) {
      if (child + 1 < heap.length && isBefore(heap[child + 1], heap[child])) child++;
      if (!isBefore(heap[child], last)) break;
      heap[at] = heap[child];
    }
    if (heap.length > 0) heap[at] = last;
    return first;
  }
}
