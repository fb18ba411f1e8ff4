import type { Etcd, Get, Key, KeyValue, Revision, WatchEvent } from '../../etcd/etcd.js';
import { patiently } from '../../etcd/patience.js';
import { txn } from '../../etcd/requests.js';
import type { Runtime } from '../../runtime/runtime.js';
import { deferred, type Deferred } from '../../runtime/waiting.js';
import { inode, INODES, parseIno, type Ino } from '../keys.js';
import { decoded } from '../records.js';
import { BoundedMap, Evictable, Miss } from './bounded-map.js';

const KEYS_PER_LOAD = 128;

/** A key, or for an inode's key its number, which is quicker to look up and takes no memory. */
export type Id = Key | Ino;

const keyOf = (id: Id): Key => (typeof id === 'number' ? inode(id) : id);
const idOf = (key: Key): Id => (key.startsWith(INODES) && parseIno(key.slice(INODES.length))) || key;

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
  private readonly slots: BoundedMap<Id, Slot>;
  private wanted: [Id, Slot][] = [];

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

  has(ino: Ino): boolean {
    const slot = this.slots.peek(ino);
    return slot !== undefined && !slot.loading;
  }

  /** A key is always read with the same `decode`. */
  get<T>(name: Id, decode: (value: Buffer) => T): Stored<T> | undefined {
    const id = typeof name === 'number' ? name : idOf(name);
    const slot = this.slots.use(id) ?? this.want(id);
    if (slot.loading) throw new Miss(slot.loading.promise, slot);
    if (slot.stored && !slot.isDecoded) {
      const { value, revision, version } = slot.stored;
      slot.stored = { value: decoded(keyOf(id), Buffer.from(value as string, 'latin1'), decode), revision, version };
      slot.isDecoded = true;
    }
    return slot.stored as Stored<T> | undefined;
  }

  /** An event settles its key, so it also overtakes a load of it. With `adopt`, a new key is kept unasked. */
  apply({ key, current }: WatchEvent, adopt: boolean): void {
    const id = idOf(key);
    let slot = this.slots.peek(id);
    if (!slot && adopt && current) this.slots.set(id, (slot = new Slot()));
    slot?.fill(current);
  }

  sweep(): void {
    this.slots.sweep();
  }

  clear(): void {
    this.slots.clear();
  }

  private want(id: Id): Slot {
    const slot = new Slot();
    slot.loading = deferred();
    this.slots.set(id, slot);
    if (this.wanted.push([id, slot]) === 1) queueMicrotask(() => this.loadWanted());
    return slot;
  }

  private loadWanted(): void {
    while (this.wanted.length > 0) void this.load(this.wanted.splice(0, KEYS_PER_LOAD));
  }

  private async load(wanted: readonly [Id, Slot][]): Promise<void> {
    const revision = this.revision();
    const request = txn(
      [],
      wanted.map(([id]): Get => ({ op: 'get', key: keyOf(id), revision })),
    );
    try {
      const { results } = await patiently(this.runtime, () => this.etcd.txn(request));
      wanted.forEach(([, slot], index) => slot.loading && slot.fill(results[index]!.found[0]));
    } catch (error) {
      for (const [id, slot] of wanted) {
        if (slot.loading && this.slots.peek(id) === slot) this.slots.delete(id);
        slot.loading?.reject(error);
      }
    }
  }
}
