import { deferred, type Deferred } from './waiting.js';

interface Turn {
  readonly start: number;
  readonly end: number;
  finished?: Deferred<void>;
}

/** Runs tasks on overlapping ranges in the order of their arrival, and the others side by side. */
export class RangeLock {
  private readonly turns = new Set<Turn>();

  async during<T>(start: number, end: number, task: () => Promise<T>): Promise<T> {
    const earlier: Promise<void>[] = [];
    for (const other of this.turns) {
      if (other.start < end && start < other.end) earlier.push((other.finished ??= deferred()).promise);
      // Whoever comes later waits for this turn, and so for that one. Without this a queue costs its length squared.
      if (start <= other.start && other.end <= end) this.turns.delete(other);
    }
    const turn: Turn = { start, end };
    this.turns.add(turn);
    try {
      if (earlier.length > 0) await Promise.all(earlier);
      return await task();
    } finally {
      this.turns.delete(turn);
      turn.finished?.resolve();
    }
  }
}
