import type { Etcd } from '../etcd/etcd.js';
import { dropLease, keepLease } from '../etcd/lease.js';
import { put, remove, unchanged } from '../etcd/requests.js';
import * as keys from '../meta/keys.js';
import type { Store } from '../meta/store.js';
import type { Lifetime } from '../runtime/runtime.js';
import type { Session } from './join.js';

/** Keeps a run's lease alive, and ends the run as soon as the cluster may have given up on it. */
export class Membership {
  private leaving = false;

  constructor(
    private readonly run: Lifetime,
    private readonly etcd: Etcd,
    private readonly session: Session,
  ) {
    keepLease(run, etcd, session);
  }

  /** Ends the run when its membership or generation is changed by anyone else. */
  watch({ cache }: Store): void {
    const { node, joined } = this.session;
    for (const [family, own] of [
      [keys.MEMBERS, keys.membership(node)],
      [keys.GENERATIONS, keys.generation(node)],
    ] as const) {
      cache.table(family).follow((key, current) => {
        if (key === own && current?.revision !== joined && !this.leaving) this.run.end(`its ${own} key was changed`);
      });
    }
  }

  isOldest({ cache }: Store): boolean {
    return cache
      .table(keys.MEMBERS)
      .all()
      .every(({ revision }) => revision >= this.session.joined);
  }

  /** Marks the departure as meant, so that peers do not fence the node. The run must own no arenas. */
  async leave(store: Store): Promise<void> {
    const { node, generation, joined, lease } = this.session;
    const now = Buffer.from(new Date(this.run.clock.wallMs()).toISOString());
    this.leaving = true;
    await store.attempt({
      checks: [unchanged(keys.membership(node), joined)],
      writes: [remove(keys.membership(node)), put(keys.departed(node), now), remove(keys.run(node, generation))],
    });
    await dropLease(this.etcd, lease);
  }
}
