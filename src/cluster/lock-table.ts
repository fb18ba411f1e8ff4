import type { Key, KeyValue, LeaseId, Revision } from '../etcd/etcd.js';
import type { Cache } from '../meta/cache/cache.js';
import * as keys from '../meta/keys.js';
import type { Ino, LockMode } from '../meta/keys.js';

/** A `lock:` key, or a `lock_want:` key. */
export interface Claim {
  readonly key: Key;
  readonly kind: LockMode | 'want';
  readonly node: string;
  readonly lease: LeaseId | undefined;
  readonly revision: Revision;
}

const NONE: readonly Claim[] = [];

/** Who holds and who wants each inode's lock, as the cache shows it. */
export class LockTable {
  private readonly claims = new Map<Ino, readonly Claim[]>();

  constructor(
    cache: Cache,
    private readonly onChange: (ino: Ino, claims: readonly Claim[]) => void,
  ) {
    cache.table(keys.LOCKS).follow((key, current) => this.apply(key, current));
    cache.table(keys.LOCK_WANTS).follow((key, current) => this.apply(key, current));
  }

  of(ino: Ino): readonly Claim[] {
    return this.claims.get(ino) ?? NONE;
  }

  private apply(key: Key, current: KeyValue | undefined): void {
    const slash = key.indexOf('/');
    const ino = Number(key.slice(key.indexOf(':') + 1, slash)) as Ino;
    const claims = this.of(ino).filter((claim) => claim.key !== key);
    if (current) {
      const kind = key.startsWith(keys.LOCK_WANTS)
        ? 'want'
        : key.startsWith('/shared/', slash)
          ? 'shared'
          : 'exclusive';
      claims.push({ key, kind, node: current.value.toString(), lease: current.lease, revision: current.revision });
    }
    if (claims.length > 0) this.claims.set(ino, claims);
    else this.claims.delete(ino);
    this.onChange(ino, claims);
  }
}
