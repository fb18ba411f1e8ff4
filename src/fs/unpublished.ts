import { changed, SECTOR_BYTES, type Inode } from '../meta/inode.js';
import { later } from '../meta/timestamp.js';
import { BLOCK_BYTES, blockCeil, blocksOf, type BlockRun } from '../storage/blocks.js';
import { endOf, SpanLayer, type StampedSpan } from '../storage/spans.js';

export type Times = Pick<Inode, 'ctime'> & Partial<Pick<Inode, 'atime' | 'mtime'>>;

/** Changes to one file that etcd does not have yet: written blocks, and times. */
export class Unpublished {
  readonly spans = new SpanLayer();
  /** Set by every change. */
  times: Times | undefined;
  /** The IDs of the requests that set those times. */
  readonly requests: string[] = [];
  blockCount = 0;
  /** Whether its blocks are known to be durable. */
  flushed = false;

  setTimes({ atime = this.times?.atime, mtime = this.times?.mtime, ctime }: Times): void {
    this.times = { atime, mtime, ctime };
  }

  /** Returns the blocks that `span` has replaced. */
  add(span: StampedSpan): BlockRun[] {
    const replaced = this.remove(span.offset, blockCeil(endOf(span)));
    this.spans.add(span);
    this.blockCount += blocksOf(span).count;
    return replaced;
  }

  /** Forgets [start, end) of the file, and returns its blocks. */
  remove(start: number, end: number): BlockRun[] {
    const runs = this.spans.cut(start, end).map(blocksOf);
    for (const { count } of runs) this.blockCount -= count;
    return runs;
  }

  /** The times to write over `inode`. A peer's link may have given it a later ctime. */
  timesOver(inode: Inode): Times {
    const { atime, mtime, ctime = inode.ctime } = this.times ?? {};
    return { atime, mtime, ctime: later(inode.ctime, ctime) };
  }

  /** The inode as it will be. Its block count is an upper bound, since an overwrite adds none. */
  over(inode: Inode): Inode {
    if (!this.times) return inode;
    const size = Math.max(inode.size, this.spans.end);
    const blocks = Math.min(
      inode.blocks + (this.blockCount * BLOCK_BYTES) / SECTOR_BYTES,
      blockCeil(size) / SECTOR_BYTES,
    );
    const { atime, mtime, ctime } = this.timesOver(inode);
    return changed(inode, { atime, mtime, ctime, size, blocks });
  }
}
