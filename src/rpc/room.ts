import { ALIGNMENT_BYTES, type BufferPool } from '../runtime/buffer-pool.js';
import type { Budget } from './budget.js';

/** Anything larger is charged to a budget. The count of calls bounds the rest. */
export const MOST_SMALL_BYTES = 64 << 10;

/** Memory for one large record. While the pool lasts it is aligned, so the device can use it with no copy. */
export class Room {
  private readonly pooled: Buffer | undefined;

  constructor(
    private readonly pool: BufferPool,
    private readonly budget: Budget,
    private readonly length: number,
  ) {
    budget.take(length);
    this.pooled = pool.takeIfIdle();
  }

  /** For the data of a READ. It holds whatever it held before. */
  alignedAtStart(): Buffer {
    return this.pooled?.subarray(0, this.length) ?? Buffer.allocUnsafe(this.length);
  }

  /** For a call: the data of a WRITE comes last. */
  alignedAtEnd(): Buffer {
    const start = -this.length & (ALIGNMENT_BYTES - 1);
    return this.pooled?.subarray(start, start + this.length) ?? Buffer.allocUnsafe(this.length);
  }

  /** Nothing may use its bytes afterwards. */
  free(): void {
    if (this.pooled) this.pool.giveBack(this.pooled);
    this.budget.giveBack(this.length);
  }
}
