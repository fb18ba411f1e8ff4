import { inBackground, type Runtime } from '../runtime/runtime.js';
import { backOff, deferred, type Deferred } from '../runtime/waiting.js';
import { ABSENT, EtcdError, isFault, type Etcd, type KeyRange, type Revision, type WatchEvent } from './etcd.js';

/** Keeps a copy of some of etcd's keys. */
export interface Mirror {
  readonly range: KeyRange;
  /** Starts over, and returns the revision that the copy now shows. */
  reload(): Promise<Revision>;
  /** Takes all the events of one revision. */
  apply(events: readonly WatchEvent[], revision: Revision): void;
}

/** Feeds a mirror from one watch: every revision, whole, once and in order, across broken streams. */
export class Feed {
  private applied = ABSENT;
  private readonly waiting = new Map<Revision, Deferred<void>>();

  constructor(
    private readonly runtime: Runtime,
    private readonly etcd: Etcd,
    private readonly mirror: Mirror,
  ) {
    runtime.signal.addEventListener('abort', () => {
      for (const waiter of this.waiting.values()) waiter.reject(runtime.signal.reason);
      this.waiting.clear();
    });
  }

  async start(): Promise<void> {
    await this.reload();
    inBackground(this.follow());
  }

  /** Waits until the mirror shows `revision`, which must have changed a key in its range. */
  async reached(revision: Revision): Promise<void> {
    this.runtime.signal.throwIfAborted();
    if (revision <= this.applied) return;
    const waiter = this.waiting.get(revision) ?? deferred();
    this.waiting.set(revision, waiter);
    return waiter.promise;
  }

  private async reload(): Promise<void> {
    for (let attempt = 0; ; attempt++) {
      try {
        return this.advance(await this.mirror.reload());
      } catch (error) {
        if (!isFault(error, 'compacted')) throw error;
        await backOff(this.runtime, attempt);
      }
    }
  }

  private async follow(): Promise<never> {
    for (let failures = 0; ; failures++) {
      const before = this.applied;
      const whole = await this.watch();
      await backOff(this.runtime, this.applied === before ? failures : (failures = 0));
      if (whole) continue;
      this.runtime.log.warn('etcd was compacted past a watch; reloading');
      await this.reload();
    }
  }

  /** Follows one stream to its end. False means that the history to resume from is gone. */
  private async watch(): Promise<boolean> {
    const { range } = this.mirror;
    const { signal } = this.runtime;
    try {
      // Not `applied + 1`: before 3.4.36, a watch that starts at the compaction revision misses its deletes.
      return await this.etcd.watch({ ...range, from: this.applied }, (events) => this.apply(events), signal);
    } catch (error) {
      signal.throwIfAborted();
      if (!(error instanceof EtcdError)) throw error;
      return error.fault !== 'compacted';
    }
  }

  private apply(events: readonly WatchEvent[]): void {
    for (let start = 0, end = 0; start < events.length; start = end) {
      const { revision } = events[start]!;
      while (events[end]?.revision === revision) end++;
      if (revision <= this.applied) continue;
      this.mirror.apply(events.slice(start, end), revision);
      this.advance(revision);
    }
  }

  private advance(revision: Revision): void {
    this.applied = revision;
    for (const [wanted, waiter] of this.waiting) {
      if (wanted > revision) continue;
      this.waiting.delete(wanted);
      waiter.resolve();
    }
  }
}
