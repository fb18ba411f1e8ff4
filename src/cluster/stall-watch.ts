import type { Cache } from '../meta/cache/cache.js';
import * as keys from '../meta/keys.js';
import { Ended, type Clock } from '../runtime/runtime.js';
import { STALLED_MS } from '../runtime/waiting.js';

/**
 * While a node stalls, its clients may move to a peer, send their requests again there, and go on to newer ones.
 * Carrying out the old copies afterwards would undo that work. So a change that sat through a stall is dropped,
 * unless no peer has committed anything since. A client that has not moved sends it again.
 */
export class StallWatch {
  private peerCommitSeenMs = -Infinity;
  private lockBrokenMs = -Infinity;

  constructor(
    private readonly clock: Clock,
    cache: Cache,
    node: string,
  ) {
    cache.table(keys.COMMITS).follow((key) => {
      if (keys.partsOf(key)[0] !== node) this.peerCommitSeenMs = clock.monotonicMs();
    });
  }

  /** A peer breaks only the lock of a node that it found stuck. */
  lockWasBroken(): void {
    this.lockBrokenMs = this.peerCommitSeenMs = this.clock.monotonicMs();
  }

  /**
   * Throws if a request may have been overtaken. Nothing can pass it after `securedMs`. `stalledSinceMs` is of a stall
   * that its connection has had.
   */
  assertCurrent(arrivedMs: number, securedMs: number, stalledSinceMs = Infinity): void {
    const waited = securedMs - arrivedMs > STALLED_MS || arrivedMs <= this.lockBrokenMs;
    if (this.peerCommitSeenMs >= Math.min(stalledSinceMs, waited ? arrivedMs : Infinity)) {
      throw new Ended('a request sat through a stall while peers went on');
    }
  }
}
