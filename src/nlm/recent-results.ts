import type { Clock } from '../runtime/runtime.js';

const KEPT_MS = 120_000;
const MOST_KEPT = 16_384;

/** Gives a copy of a call the result of the first from memory. Clients on UDP repeat theirs often, and some have no record in etcd. */
export class RecentResults<T> {
  /** Oldest first. */
  private readonly entries = new Map<string, { readonly result: Promise<T>; readonly atMs: number }>();

  constructor(private readonly clock: Clock) {}

  once(id: string, work: () => Promise<T>): Promise<T> {
    const atMs = this.clock.monotonicMs();
    for (const [oldId, entry] of this.entries) {
      if (this.entries.size < MOST_KEPT && atMs - entry.atMs < KEPT_MS) break;
      this.entries.delete(oldId);
    }
    const known = this.entries.get(id);
    if (known) return known.result;
    const result = work();
    this.entries.set(id, { result, atMs });
    result.catch(() => this.entries.delete(id));
    return result;
  }
}
