/** What is left after a sweep, so that sweeps are rare. */
const SWEEP_TO = 0.9;

export abstract class Evictable {
  /** Reads that are waiting for, or relying on, this entry. */
  pins = 0;
  used = true;
  /** What the map has counted for it. */
  weight = 0;
}

/** Keeps the total weight of unpinned entries within a capacity, dropping those not used since the last sweep. */
export class BoundedMap<Entry extends Evictable> {
  private readonly entries = new Map<string, Entry>();
  private total = 0;

  constructor(private readonly capacity: number) {}

  get weight(): number {
    return this.total;
  }

  use(key: string): Entry | undefined {
    const entry = this.entries.get(key);
    if (entry) entry.used = true;
    return entry;
  }

  peek(key: string): Entry | undefined {
    return this.entries.get(key);
  }

  set(key: string, entry: Entry): void {
    this.delete(key);
    this.entries.set(key, entry);
    this.weigh(entry, 1);
  }

  weigh(entry: Entry, weight: number): void {
    this.total += weight - entry.weight;
    entry.weight = weight;
  }

  delete(key: string): void {
    this.total -= this.entries.get(key)?.weight ?? 0;
    this.entries.delete(key);
  }

  clear(): void {
    this.entries.clear();
    this.total = 0;
  }

  /** The last entry standing stays, however heavy, or a file with very many extents would load for every request. */
  sweep(): void {
    if (this.total <= this.capacity) return;
    let visits = 2 * this.entries.size;
    for (const [key, entry] of this.entries) {
      if (this.total <= this.capacity * SWEEP_TO || this.entries.size === 1 || visits-- === 0) return;
      if (!entry.used && entry.pins === 0) {
        this.delete(key);
        continue;
      }
      entry.used = false;
      this.entries.delete(key);
      this.entries.set(key, entry);
    }
  }
}

/** Thrown by a read of something that the cache is still loading. It carries no stack, being routine. */
export class Miss {
  constructor(
    readonly loaded: Promise<void>,
    readonly entry?: Evictable,
  ) {}
}
