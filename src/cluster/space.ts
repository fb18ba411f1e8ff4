import { put, remove } from '../etcd/requests.js';
import type { BlockUsage } from '../meta/block-usage.js';
import { FsError } from '../meta/fs-error.js';
import * as keys from '../meta/keys.js';
import type { Store } from '../meta/store.js';
import { Doorbell } from '../runtime/doorbell.js';
import { Queues } from '../runtime/queues.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { sleep } from '../runtime/waiting.js';
import { BLOCK_BYTES, type BlockRun } from '../storage/blocks.js';
import { Allocator, type Stream } from './allocator.js';
import { Arenas, quarantinedBytes, type Claimed } from './arenas.js';
import type { DeviceSize } from './device-size.js';
import type { Session } from './join.js';
import type { Readers } from './readers.js';
import type { Route } from './route.js';

const POLL_MS = 10;
const TEND_EVERY_MS = 1000;
/** After a change of members, time for arenas to be freed or taken back. */
const SETTLE_MS = 3000;

/** Finds a run its blocks: in its own arenas, in unowned ones, or in those that peers will give up. */
export class Space {
  readonly allocator: Allocator;
  private readonly arenas: Arenas;
  private readonly owned = new Set<number>();
  private readonly turns = new Queues<'shortage'>();
  private size: DeviceSize | undefined;
  private tending: Promise<void> = Promise.resolve();
  private opening: Promise<void> = Promise.resolve();
  private leaving = false;
  private settlesMs = 0;

  constructor(
    private readonly runtime: Runtime,
    private readonly store: Store,
    private readonly usage: BlockUsage,
    private readonly readers: Readers,
    private readonly session: Session,
    /** Publishes what is pending and deletes what is orphaned, which may free blocks. */
    private readonly reclaim: () => Promise<void>,
  ) {
    this.allocator = new Allocator(usage);
    this.arenas = new Arenas(store, session);
    for (const family of [keys.MEMBERS, keys.FENCE_CLAIMS] as const) {
      store.cache.table(family).follow(() => (this.settlesMs = runtime.clock.monotonicMs() + SETTLE_MS));
    }
  }

  async allocate(count: number, stream?: Stream): Promise<BlockRun[]> {
    const runs = this.allocator.take(count, stream) ?? (await this.turns.run('shortage', () => this.procure(count)));
    // A cache that still shows the blocks in their old file would pass a read of them.
    await this.readers.confirmed(this.usage.lastFreed);
    return runs;
  }

  /** For when the volume under the device is full: blocks that were written before still have room on it. */
  async reuseOldBlocks(): Promise<void> {
    await this.reclaim();
    await this.catchUp();
    this.allocator.rewind();
  }

  /** Across the whole cluster, but for what peers have yet to publish. What is in quarantine is not free. */
  async freeBytes(): Promise<number> {
    await this.catchUp();
    const usedBlocks = this.usage.referenced.count + this.allocator.heldBlocks;
    const unusableBytes = quarantinedBytes(this.store.cache, this.usage.referenced);
    return Math.max(0, this.store.format.deviceBytes - usedBlocks * BLOCK_BYTES - unusableBytes);
  }

  /** Nothing can be allocated before this. */
  async start(route: Route, size: DeviceSize): Promise<void> {
    this.size = size;
    await this.followSize();
    // Which of their blocks are free takes a scan to tell, and only writes need wait for that.
    this.tending = this.opening = this.openAll(await this.arenas.takeBack(route));
    inBackground(this.opening);
  }

  /** Answers peers that are short of space, and picks up after earlier runs that end late, until the run ends. */
  async tend(route: Route): Promise<void> {
    const bell = new Doorbell(this.runtime);
    this.store.cache.table(keys.ARENA_WANTS).follow(bell.ring);
    await this.opening;
    for (;;) {
      await bell.wait(this.peerComesFirst() ? POLL_MS : TEND_EVERY_MS);
      await this.followSize();
      if (this.leaving) return;
      await (this.tending = this.takeBack(route).then(() => (this.peerComesFirst() ? this.giveUpOne() : undefined)));
    }
  }

  /** For a clean leave, once nothing is being written. */
  async giveUpAll(): Promise<void> {
    this.leaving = true;
    await this.tending;
    await Promise.all([...this.owned].map((id) => this.giveUp(id)));
  }

  private async takeBack(route: Route): Promise<void> {
    await this.openAll(await this.arenas.takeBack(route));
  }

  private async openAll(arenas: readonly Claimed[]): Promise<void> {
    for (const arena of arenas) await this.open(arena);
  }

  private async followSize(): Promise<void> {
    const { arenas } = this;
    const reachableBytes = (await this.size?.reachableBytes()) ?? 0;
    if (reachableBytes <= arenas.reachableBytes) return;
    arenas.reachableBytes = reachableBytes;
    for (const id of this.owned) this.allocator.widen(arenas.blocksOf(id));
  }

  /** Holds no blocks while it waits, or two nodes could each keep what the other lacks. */
  private async procure(count: number): Promise<BlockRun[]> {
    const { store, arenas, allocator, session } = this;
    const want = keys.arenaWant(session.node);
    await this.opening;
    try {
      for (let reclaimed = false; ;) {
        await this.catchUp();
        await this.followSize();
        const runs = allocator.take(count);
        if (runs) return runs;
        const claimed = this.peerComesFirst() ? undefined : await arenas.claim((id) => this.freeIn(id) > 0);
        if (claimed) {
          await this.open(claimed);
        } else if (!reclaimed && !this.peerComesFirst()) {
          await this.reclaim();
          reclaimed = true;
        } else if (reclaimed && (await this.isExhausted(count))) {
          throw new FsError('ENOSPC');
        } else if (this.wantedSince() === Infinity) {
          await store.attempt({ checks: [], writes: [put(want, Buffer.from(session.node), session.lease)] });
        } else {
          await sleep(this.runtime, POLL_MS);
        }
      }
    } finally {
      if (this.wantedSince() < Infinity) await store.attempt({ checks: [], writes: [remove(want)] });
    }
  }

  private async isExhausted(count: number): Promise<boolean> {
    await this.catchUp();
    const fencing = this.store.cache.table(keys.FENCE_CLAIMS).all().length > 0;
    const mayReturn = fencing || this.runtime.clock.monotonicMs() < this.settlesMs;
    const owned = mayReturn ? this.arenas.ofAnyone() : this.arenas.ofMembers();
    const elsewhere = [...this.arenas.unowned(), ...owned.filter((id) => !this.owned.has(id))];
    return elsewhere.reduce((sum, id) => sum + this.freeIn(id), this.allocator.available(count)) < count;
  }

  private async giveUpOne(): Promise<void> {
    await this.catchUp();
    if (this.arenas.unowned().some((id) => this.freeIn(id) > 0) || !this.peerComesFirst()) return;
    const [roomiest] = [...this.owned].map((id) => ({ id, free: this.freeIn(id) })).sort((a, b) => b.free - a.free);
    if (roomiest && roomiest.free > 0) await this.giveUp(roomiest.id);
  }

  private async giveUp(id: number): Promise<void> {
    const blocks = this.arenas.blocksOf(id);
    this.owned.delete(id);
    this.allocator.close(blocks);
    while (this.allocator.holdsAny(blocks)) {
      await this.reclaim();
      await sleep(this.runtime, POLL_MS);
    }
    await this.arenas.giveUp(id);
  }

  private async open({ id, revision }: Claimed): Promise<void> {
    await this.usage.reached(revision);
    this.owned.add(id);
    this.allocator.open(this.arenas.blocksOf(id));
  }

  /** Nodes that are short of space are served in the order in which they asked. */
  private peerComesFirst(): boolean {
    const since = this.wantedSince();
    return this.store.cache
      .table(keys.ARENA_WANTS)
      .all()
      .some(({ revision }) => revision < since);
  }

  private wantedSince(): number {
    return this.store.cache.table(keys.ARENA_WANTS).get(keys.arenaWant(this.session.node))?.revision ?? Infinity;
  }

  private freeIn(id: number): number {
    const blocks = this.arenas.blocksOf(id);
    return blocks.count - this.usage.referenced.countIn(blocks);
  }

  private async catchUp(): Promise<void> {
    await this.usage.reached(await this.store.cache.barrier());
  }
}
