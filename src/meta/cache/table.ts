import type { Key, KeyValue } from '../../etcd/etcd.js';
import { flawOf } from '../cluster-keys.js';

type Listener = (key: Key, current: KeyValue | undefined) => void;

/** A small family of keys that the cache always holds whole, such as the members or the locks. A flawed one is missing. */
export class Table {
  private readonly rows = new Map<Key, KeyValue>();
  private readonly listeners: Listener[] = [];

  get(key: Key): KeyValue | undefined {
    return this.rows.get(key);
  }

  all(): KeyValue[] {
    return [...this.rows.values()];
  }

  /** `listener` hears of each present key, then of each change. Other tables may not show that revision yet. */
  follow(listener: Listener): void {
    this.listeners.push(listener);
    for (const [key, current] of this.rows) listener(key, current);
  }

  apply(key: Key, kv: KeyValue | undefined): void {
    // The copy lets go of the message that the value came in.
    const current =
      kv && !flawOf(kv)
        ? {
            key,
            value: Buffer.from(kv.value),
            revision: kv.revision,
            created: kv.created,
            version: kv.version,
            lease: kv.lease,
          }
        : undefined;
    if (current) this.rows.set(key, current);
    else this.rows.delete(key);
    for (const listener of this.listeners) listener(key, current);
  }

  /** Takes a fresh copy of the family, as the changes that lead to it. */
  replace(kvs: readonly KeyValue[]): void {
    const kept = new Set(kvs.map(({ key }) => key));
    for (const key of [...this.rows.keys()]) if (!kept.has(key)) this.apply(key, undefined);
    for (const kv of kvs) if (this.rows.get(kv.key)?.revision !== kv.revision) this.apply(kv.key, kv);
  }
}
