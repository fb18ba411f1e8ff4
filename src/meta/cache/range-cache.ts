import type { Etcd, Key, Revision, WatchEvent } from '../../etcd/etcd.js';
import { scan, scanNumbered } from '../../etcd/patience.js';
import { under } from '../../etcd/requests.js';
import type { Runtime } from '../../runtime/runtime.js';
import { groupOf } from '../keys.js';
import { BoundedMap, Evictable, Miss } from './bounded-map.js';

/** An empty index takes the memory of this many entries. */
const INDEX_WEIGHT = 5;

export type Change = Pick<WatchEvent, 'key' | 'current'>;

/** The keys of one `family:x/` group, arranged for use. */
export interface Index {
  readonly size: number;
  /** Takes the changes of one revision. It never throws. */
  apply(changes: readonly Change[]): void;
}

class Slot extends Evictable {
  /** Set until the index has caught up. Revisions that arrive meanwhile wait in `backlog`. */
  loading: Promise<void> | undefined;
  backlog: (readonly Change[])[] = [];

  constructor(readonly index: Index) {
    super();
  }
}

/** Whole groups of keys (a directory's entries, a file's extents), all as of `revision()`. */
export class RangeCache {
  private readonly slots: BoundedMap<Slot>;

  constructor(
    private readonly runtime: Runtime,
    private readonly etcd: Etcd,
    private readonly revision: () => Revision,
    capacity: number,
  ) {
    this.slots = new BoundedMap(capacity);
  }

  get size(): number {
    return this.slots.weight;
  }

  /** The group's index if it is at hand. */
  peek(group: Key): Index | undefined {
    const slot = this.slots.use(group);
    return slot?.loading ? undefined : slot?.index;
  }

  /** Loads the group into the `empty` index, unless it is being loaded already. */
  miss(group: Key, empty: Index, isVastAndNumbered = false): Miss {
    let slot = this.slots.peek(group);
    if (!slot?.loading) {
      slot = new Slot(empty);
      this.slots.set(group, slot);
      slot.loading = this.load(group, slot, isVastAndNumbered);
    }
    return new Miss(slot.loading, slot);
  }

  /** Takes an index that is known to be right with no load. */
  seed<T extends Index>(group: Key, index: T): T {
    const slot = new Slot(index);
    this.slots.set(group, slot);
    this.slots.weigh(slot, INDEX_WEIGHT);
    return index;
  }

  apply(events: readonly Change[]): void {
    const changed = new Map<Slot, Change[]>();
    for (const event of events) {
      const slot = this.slots.peek(groupOf(event.key));
      if (slot && !changed.get(slot)?.push(event)) changed.set(slot, [event]);
    }
    for (const [slot, changes] of changed) {
      if (slot.loading) slot.backlog.push(changes);
      else slot.index.apply(changes);
      this.slots.weigh(slot, INDEX_WEIGHT + slot.index.size);
    }
  }

  sweep(): void {
    this.slots.sweep();
  }

  clear(): void {
    this.slots.clear();
  }

  private async load(group: Key, slot: Slot, isVastAndNumbered: boolean): Promise<void> {
    const { runtime, etcd } = this;
    const pages = isVastAndNumbered
      ? scanNumbered(runtime, etcd, group, this.revision())
      : scan(runtime, etcd, under(group), this.revision());
    try {
      for await (const page of pages) {
        slot.index.apply(page.map((current) => ({ key: current.key, current })));
      }
    } catch (error) {
      if (this.slots.peek(group) === slot) this.slots.delete(group);
      throw error;
    }
    for (const changes of slot.backlog.splice(0)) slot.index.apply(changes);
    slot.loading = undefined;
    if (this.slots.peek(group) === slot) this.slots.weigh(slot, INDEX_WEIGHT + slot.index.size);
  }
}
