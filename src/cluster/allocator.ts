import type { Revision } from '../etcd/etcd.js';
import type { BlockUsage } from '../meta/block-usage.js';
import { inBackground } from '../runtime/runtime.js';
import { BlockBitmap, firstFreeRun } from '../storage/block-bitmap.js';
import type { BlockRun } from '../storage/blocks.js';

const MOST_HEADROOM_BLOCKS = 8192;

/** A file that is being written in order. The allocator keeps it up to date. */
export interface Stream {
  /** The block after its last. */
  nextBlock: number;
  /** How long it has gone on. It is expected to go on as long again. */
  blocks: number;
}

/** Hands out the blocks of the arenas that this run owns. A block is free if no extent names it and it is not held. */
export class Allocator {
  /** Blocks that were handed out and that `usage` does not show yet: being written, pending, or being published. */
  private readonly held = new BlockBitmap();
  /** The first is the one being filled. */
  private readonly arenas: BlockRun[] = [];
  private cursor = 0;

  constructor(private readonly usage: Pick<BlockUsage, 'referenced' | 'reached'>) {}

  get heldBlocks(): number {
    return this.held.count;
  }

  /** `usage` must show the revision at which the arena was claimed. */
  open(arena: BlockRun): void {
    this.arenas.unshift(arena);
    this.cursor = arena.first;
  }

  /** For an open arena whose end has moved out. */
  widen(arena: BlockRun): void {
    this.arenas[this.arenas.findIndex(({ first }) => first === arena.first)] = arena;
  }

  close({ first }: BlockRun): void {
    this.arenas.splice(
      this.arenas.findIndex((arena) => arena.first === first),
      1,
    );
    this.cursor = this.arenas[0]?.first ?? 0;
  }

  /** Goes on from the lowest block. */
  rewind(): void {
    this.cursor = this.arenas.sort((a, b) => a.first - b.first)[0]?.first ?? 0;
  }

  holdsAny({ first, count }: BlockRun): boolean {
    return this.held.nextIn(first, first + count) < first + count;
  }

  /** How many blocks could be taken now, counting no further than `most`. */
  available(most: number): number {
    return this.find(most).reduce((sum, { count }) => sum + count, 0);
  }

  /** All `count` blocks or none. Each must be released or settled. */
  take(count: number, stream?: Stream): BlockRun[] | undefined {
    const runs = (stream && this.continue(stream, count)) ?? this.takeAtCursor(count, stream);
    if (runs && stream) {
      stream.nextBlock = runs.at(-1)!.first + runs.at(-1)!.count;
      stream.blocks += count;
    }
    return runs;
  }

  /** Gives back blocks that no write in flight and no publication can still name. */
  release(run: BlockRun): void {
    this.held.delete(run);
  }

  /** Hands over blocks that were published at `revision`. From then on only their extents keep them. */
  settle(runs: readonly BlockRun[], revision: Revision): void {
    inBackground(this.usage.reached(revision).then(() => runs.forEach((run) => this.release(run))));
  }

  private takeAtCursor(count: number, stream: Stream | undefined): BlockRun[] | undefined {
    const runs = this.find(count);
    const last = runs.at(-1);
    if (!last || runs.reduce((sum, run) => sum + run.count, 0) < count) return undefined;
    for (const run of runs) this.held.add(run);
    const filling = this.arenas.findIndex(
      (arena) => arena.first <= last.first && last.first < arena.first + arena.count,
    );
    if (filling > 0) this.arenas.push(...this.arenas.splice(0, filling));
    this.passOver(last, stream);
    return runs;
  }

  private continue(stream: Stream, count: number): BlockRun[] | undefined {
    const { nextBlock: first } = stream;
    const arena = this.arenas.find((open) => open.first <= first && first + count <= open.first + open.count);
    const run = arena && firstFreeRun(this.usage.referenced, this.held, first, first + count, count);
    if (run?.count !== count) return undefined;
    this.held.add(run);
    if (arena === this.arenas[0] && first <= this.cursor && this.cursor <= first + count) this.passOver(run, stream);
    return [run];
  }

  /** Moves the cursor past a run, and past room for its stream. Others get that room only on the next round. */
  private passOver(run: BlockRun, stream: Stream | undefined): void {
    const { first, count } = this.arenas[0]!;
    const headroom = Math.min(stream?.blocks ?? 0, MOST_HEADROOM_BLOCKS);
    this.cursor = Math.min(run.first + run.count + headroom, first + count);
  }

  /** Next fit, once round all the arenas, so that a stream of writes lies in order on the disk. */
  private find(most: number): BlockRun[] {
    const runs: BlockRun[] = [];
    const gather = (from: number, end: number): void => {
      for (let run; most > 0 && (run = firstFreeRun(this.usage.referenced, this.held, from, end, most));) {
        runs.push(run);
        most -= run.count;
        from = run.first + run.count;
      }
    };
    for (const [index, { first, count }] of this.arenas.entries()) {
      if (most === 0) break;
      gather(index === 0 ? this.cursor : first, first + count);
      if (index === 0) gather(first, this.cursor);
    }
    return runs;
  }
}
