import { ABSENT, type Revision } from '../etcd/etcd.js';
import type { Cache } from '../meta/cache/cache.js';
import * as keys from '../meta/keys.js';
import { Ended, inBackground, type Runtime } from '../runtime/runtime.js';
import { repeat } from '../runtime/waiting.js';

const BEAT_MS = 100;
/** A process that misses its beats for this long was frozen. */
const FROZEN_MS = 500;
/** A request that has waited this long was stalled. */
const STALLED_MS = 1000;
/** What is read this soon after a stall may have lain in a socket all through it. */
const BACKLOG_MS = 250;

/** When a request was read, and the latest revision at which it is known not to have been sent yet. */
export interface Arrival {
  readonly atMs: number;
  readonly revision: Revision;
}

/** The revision of the last commit of the nodes that `accept` takes. */
function lastCommitOf(cache: Cache, accept: (node: string) => boolean): Revision {
  let last = ABSENT;
  for (const { key, revision } of cache.table(keys.COMMITS).all()) {
    if (revision > last && accept(keys.partsOf(key)[0]!)) last = revision;
  }
  return last;
}

export const lastCommit = (cache: Cache, node: string): Revision => lastCommitOf(cache, (other) => other === node);

/**
 * While a node stalls, its clients may move to a peer, send their requests again there, and go on to newer ones.
 * Carrying out the old copies afterwards would undo that work. So a change that sat through a stall is dropped,
 * unless no peer has committed anything since. A client that has not moved sends it again.
 */
export class StallWatch {
  private beat: Arrival;
  private stall = { backlogEndsMs: -Infinity, revision: ABSENT };

  constructor(
    private readonly runtime: Runtime,
    private readonly cache: Cache,
    private readonly node: string,
  ) {
    this.beat = { atMs: runtime.clock.monotonicMs(), revision: cache.revision };
    inBackground(repeat(runtime, BEAT_MS, () => void this.now()));
  }

  arrival(): Arrival {
    const now = this.now();
    return now.atMs < this.stall.backlogEndsMs ? { atMs: now.atMs, revision: this.stall.revision } : now;
  }

  /** Notes how long a request has had to wait, as those behind it in its socket have waited too. */
  waited({ atMs, revision }: Arrival): void {
    if (this.now().atMs - atMs > STALLED_MS) this.stalledSince(revision);
  }

  stalledSince(revision: Revision): void {
    const nowMs = this.runtime.clock.monotonicMs();
    const since = nowMs < this.stall.backlogEndsMs && this.stall.revision < revision ? this.stall.revision : revision;
    this.stall = { backlogEndsMs: nowMs + BACKLOG_MS, revision: since };
  }

  /** Throws if a request may have been overtaken through a peer. */
  assertCurrent({ atMs, revision }: Arrival): void {
    const stalled = this.now().atMs - atMs > STALLED_MS || atMs < this.stall.backlogEndsMs;
    if (stalled && lastCommitOf(this.cache, (node) => node !== this.node) > revision) {
      throw new Ended('a request sat through a stall while peers went on');
    }
  }

  private now(): Arrival {
    const last = this.beat;
    this.beat = { atMs: this.runtime.clock.monotonicMs(), revision: this.cache.revision };
    if (this.beat.atMs - last.atMs > FROZEN_MS) this.stalledSince(last.revision);
    return this.beat;
  }
}
