import { EtcdError, type Etcd } from '../etcd/etcd.js';
import { put, remove, unchanged } from '../etcd/requests.js';
import * as keys from '../meta/keys.js';
import type { Store } from '../meta/store.js';
import { inBackground, type Lifetime } from '../runtime/runtime.js';
import { sleep } from '../runtime/waiting.js';
import type { Session } from './join.js';

const RENEWALS_PER_TTL = 4;
const RETRY_MS = 100;
const RENEWAL_TIMEOUT_MS = 1000;

/** Keeps a run's lease alive, and ends the run as soon as the cluster may have given up on it. */
export class Membership {
  private cancelSelfFence = (): void => undefined;
  private leaving = false;

  constructor(
    private readonly run: Lifetime,
    private readonly etcd: Etcd,
    private readonly session: Session,
  ) {
    run.signal.addEventListener('abort', () => this.cancelSelfFence());
    this.renewedAt(session.leaseSentMs);
    inBackground(this.renew());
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

  /** Marks the departure as meant, so that peers do not fence the node. The run must own no arenas. */
  async leave(store: Store): Promise<void> {
    const { node, generation, joined, lease } = this.session;
    const now = Buffer.from(new Date(this.run.clock.wallMs()).toISOString());
    this.leaving = true;
    await store.attempt({
      checks: [unchanged(keys.membership(node), joined)],
      writes: [remove(keys.membership(node)), put(keys.departed(node), now), remove(keys.run(node, generation))],
    });
    // If this is lost, the lease expires by itself.
    await this.etcd.revokeLease(lease).catch(() => undefined);
  }

  /** etcd counts the TTL from when it got the renewal, so counting from when it was sent always runs out first. */
  private renewedAt(sentMs: number): void {
    const { clock, signal, end } = this.run;
    this.cancelSelfFence();
    if (signal.aborted) return;
    const leftMs = sentMs + this.session.leaseTtlMs - clock.monotonicMs();
    this.cancelSelfFence = clock.after(Math.max(0, leftMs), () => end('its lease was not renewed in time'));
  }

  private async renew(): Promise<void> {
    const { lease, leaseTtlMs } = this.session;
    const intervalMs = leaseTtlMs / RENEWALS_PER_TTL;
    for (let restMs = intervalMs; ;) {
      await sleep(this.run, restMs);
      const sentMs = this.run.clock.monotonicMs();
      try {
        if (!(await this.etcd.renewLease(lease, Math.min(intervalMs, RENEWAL_TIMEOUT_MS))))
          return this.run.end('its lease expired');
        this.renewedAt(sentMs);
        restMs = intervalMs;
      } catch (error) {
        if (!(error instanceof EtcdError)) throw error;
        restMs = RETRY_MS;
      }
    }
  }
}
