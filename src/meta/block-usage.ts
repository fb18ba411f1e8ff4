import { ABSENT, type Etcd, type KeyValue, type LeaseId, type Revision, type WatchEvent } from '../etcd/etcd.js';
import { Feed } from '../etcd/feed.js';
import { patiently, scan } from '../etcd/patience.js';
import { get } from '../etcd/requests.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { sleep } from '../runtime/waiting.js';
import { BlockBitmap } from '../storage/block-bitmap.js';
import { blocksOf, type BlockRun } from '../storage/blocks.js';
import { LABEL_BLOCKS } from '../storage/label.js';
import { grown, type Format } from './format.js';
import { FsError } from './fs-error.js';
import { holdHistory } from './history.js';
import { EXTENTS, FORMAT, HEAD } from './keys.js';
import { decodeExtent } from './records.js';

const LONGEST_SCAN_SECONDS = 120;
const WATCH_STARTS_WITHIN_MS = 1000;

const meets = (blocks: BlockBitmap, { first, count }: BlockRun): boolean =>
  count > 0 && blocks.nextIn(first, first + count) < first + count;

function occupy(referenced: BlockBitmap, shared: BlockBitmap, run: BlockRun): void {
  if (meets(referenced, run)) shared.add(run);
  referenced.add(run);
}

/**
 * Which blocks of the device some extent names. It has a watch of its own, because only an extent's previous value
 * says what its change has freed. The range runs on past `format` to `head`, so that every commit moves it.
 */
export class BlockUsage {
  private readonly feed: Feed;
  private hasDamage = false;
  /** Damage: blocks that several extents name. Only a new scan can tell when the last of them has gone. */
  private shared = new BlockBitmap();
  referenced = new BlockBitmap();
  /** No block has left `referenced` since this revision. */
  lastFreed = ABSENT;

  constructor(
    private readonly runtime: Runtime,
    private readonly etcd: Etcd,
    private format: Format,
    private readonly node: string,
  ) {
    this.feed = new Feed(runtime, etcd, {
      range: { key: EXTENTS, end: `${HEAD}\0` },
      withPrevious: true,
      reload: () => this.reload(),
      apply: (events) => this.followSize(events) && this.apply(events.filter(({ key }) => key.startsWith(EXTENTS))),
    });
  }

  start(): Promise<void> {
    return this.feed.start();
  }

  /** Waits until `referenced` shows the commit at `revision`. */
  reached(revision: Revision): Promise<void> {
    return this.feed.reached(revision);
  }

  private async reload(): Promise<Revision> {
    const { lease, revision } = await patiently(this.runtime, () =>
      holdHistory(this.etcd, this.node, LONGEST_SCAN_SECONDS),
    );
    const { found } = await patiently(this.runtime, () => this.etcd.get({ ...get(FORMAT), revision }));
    this.format = grown(this.format, found[0]);
    this.hasDamage = false;
    const [referenced, shared] = [new BlockBitmap(), new BlockBitmap()];
    referenced.add({ first: 0, count: LABEL_BLOCKS });
    for await (const page of scan(this.runtime, this.etcd, EXTENTS, revision)) {
      for (const extent of page) occupy(referenced, shared, this.blocksOf(extent));
    }
    [this.referenced, this.shared] = [referenced, shared];
    this.lastFreed = revision;
    inBackground(this.releaseHistory(lease));
    return revision;
  }

  private async releaseHistory(lease: LeaseId): Promise<void> {
    await sleep(this.runtime, WATCH_STARTS_WITHIN_MS);
    await patiently(this.runtime, () => this.etcd.revokeLease(lease));
  }

  /** False if an extent that was left out for lying past the end of the device may lie on it now. */
  private followSize(events: readonly WatchEvent[]): boolean {
    const before = this.format;
    this.format = grown(before, events.find(({ key }) => key === FORMAT)?.current);
    return this.format === before || !this.hasDamage;
  }

  private apply(events: readonly WatchEvent[]): boolean {
    if (events.some(({ current, previous }) => !previous && current?.version !== 1)) return false;
    const freed = events.flatMap(({ previous }) => (previous ? this.blocksOf(previous) : []));
    if (freed.some((run) => meets(this.shared, run))) return false;
    for (const run of freed) this.referenced.delete(run);
    if (freed.length > 0) this.lastFreed = events[0]!.revision;
    for (const { current } of events) if (current) occupy(this.referenced, this.shared, this.blocksOf(current));
    return true;
  }

  private blocksOf(extent: KeyValue): BlockRun {
    try {
      return blocksOf(decodeExtent(extent, this.format.deviceBytes));
    } catch (error) {
      if (!(error instanceof FsError)) throw error;
      this.runtime.log.error(error.message);
      this.hasDamage = true;
      return { first: 0, count: 0 };
    }
  }
}
