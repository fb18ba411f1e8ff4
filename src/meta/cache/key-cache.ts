import type { Etcd, Key, KeyValue, Revision, WatchEvent } from '../../etcd/etcd.js';
import { patiently } from '../../etcd/patience.js';
import { get, txn } from '../../etcd/requests.js';
import type { Runtime } from '../../runtime/runtime.js';
import { deferred, type Deferred } from '../../runtime/waiting.js';
import { decoded } from '../records.js';
import { BoundedMap, Evictable, Miss } from './bounded-map.js';

const KEYS_PER_LOAD = 128;

/** A key's value, with what a comparison needs. */
export interface Stored<T> {
  readonly value: T;
  readonly revision: Revision;
  readonly version: number;
}

class Slot extends Evictable {
  loading: Deferred<void> | undefined;
  /** Undefined for a missing key. The value is latin1 until first read: a Buffer would keep its whole message. */
  stored: Stored<unknown> | undefined;
  isDecoded = false;

  fill(kv: KeyValue | undefined): void {
    this.stored = kv && { value: kv.value.toString('latin1'), revision: kv.revision, version: kv.version };
    this.isDecoded = false;
    this.loading?.resolve();
    this.loading = undefined;
  }
}

/** Single keys, present or known to be missing, all as of `revision()`. */
export class KeyCache {
  private readonly slots: BoundedMap<Slot>;
  private wanted: [Key, Slot][] = [];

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

  has(key: Key): boolean {
    const slot = this.slots.peek(key);
    return slot !== undefined && !slot.loading;
  }

  /** A key is always read with the same `decode`. */
  get<T>(key: Key, decode: (value: Buffer) => T): Stored<T> | undefined {
    const slot = this.slots.use(key) ?? this.want(key);
    if (slot.loading) throw new Miss(slot.loading.promise, slot);
    if (slot.stored && !slot.isDecoded) {
      const { value, revision, version } = slot.stored;
      slot.stored = { value: decoded(key, Buffer.from(value as string, 'latin1'), decode), revision, version };
      slot.isDecoded = true;
    }
    return slot.stored as Stored<T> | undefined;
  }

  /** An event settles its key, so it also overtakes a load of it. With `adopt`, a new key is kept unasked. */
  apply({ key, current }: WatchEvent, adopt: boolean): void {
    let slot = this.slots.peek(key);
    if (!slot && adopt && current) this.slots.set(key, (slot = new Slot()));
    slot?.fill(current);
  }

  sweep(): void {
    this.slots.sweep();
  }

  clear(): void {
    this.slots.clear();
  }

  private want(key: Key): Slot {
    const slot = new Slot();
    slot.loading = deferred();
    this.slots.set(key, slot);
    if (this.wanted.push([key, slot]) === 1) queueMicrotask(() => this.loadWanted());
    return slot;
  }

  private loadWanted(): void {
    while (this.wanted.length > 0) void this.load(this.wanted.splice(0, KEYS_PER_LOAD));
  }

  private async load(wanted: readonly [Key, Slot][]): Promise<void> {
    const revision = this.revision();
    const request = txn(
      [],
      wanted.map(([key]) => ({ ...get(key), revision })),
    );
    try {
      const { results } = await patiently(this.runtime, () => this.etcd.txn(request));
      wanted.forEach(([, slot], index) => slot.loading && slot.fill(results[index]!.found[0]));
    } catch (error) {
      for (const [key, slot] of wanted) {
        if (slot.loading && this.slots.peek(key) === slot) this.slots.delete(key);
        slot.loading?.reject(error);
      }
    }
  }
}
