import { NbdError } from '../nbd/protocol.js';
import { piecesOf, PIECE_BYTES, type Client, type Range, type Volume } from '../nbd/volume.js';
import { BufferPool } from '../runtime/buffer-pool.js';
import { RangeLock } from '../runtime/range-lock.js';
import { messageOf } from '../runtime/refusal.js';
import { Rounds } from '../runtime/rounds.js';
import type { Runtime } from '../runtime/runtime.js';
import { blockCeil, blockFloor } from '../storage/blocks.js';
import type { Device } from '../storage/device.js';

const STAGED_WRITES = 64;
const ZEROS = Buffer.alloc(PIECE_BYTES);

/** The gateway's device, as all of its connections use it together. */
export class SharedDevice {
  private readonly staging = new BufferPool(PIECE_BYTES, STAGED_WRITES);
  private readonly turns = new RangeLock();
  private readonly flushes = new Rounds(() => this.attempt(() => this.device.flush(), true));
  /** How often unflushed writes may have been lost, and how many of those some client has been told of. */
  private losses = 0;
  private reportedLosses = 0;

  constructor(
    private readonly runtime: Runtime,
    private readonly device: Device,
  ) {}

  /** Linux reports a loss once, to whoever flushes first. Here the next flush of every connection fails. */
  open(client: Client): Omit<Volume, 'readOnly' | 'description' | 'close'> {
    let knownLosses = this.reportedLosses;
    return {
      sizeBytes: this.device.sizeBytes,
      staging: this.staging,
      read: (range) => this.read(range),
      write: (offset, data) => this.write(offset, data),
      zero: (range, mayLeaveHole) => this.zero(range, mayLeaveHole, client),
      // Node has no call to discard blocks or to find holes, and the protocol lets a server do neither.
      trim: () => Promise.resolve(),
      allocation: ({ length }) => Promise.resolve([{ length, isHole: false }]),
      flush: async () => {
        const knownBefore = knownLosses;
        await this.flushes.join().catch(() => undefined);
        if (knownBefore === this.losses) return;
        knownLosses = this.reportedLosses = this.losses;
        throw new NbdError('EIO', 'writes since the last flush may have been lost');
      },
    };
  }

  private async read({ offset, length }: Range): Promise<Buffer> {
    const data = Buffer.allocUnsafe(length);
    await this.attempt(() => this.device.read(offset, data));
    return data;
  }

  /** A partial block is read, changed and written back, while no other write touches it. */
  private write(offset: number, data: Buffer): Promise<void> {
    const [start, end] = [blockFloor(offset), blockCeil(offset + data.length)];
    return this.turns.during(start, end, async () => {
      const blocks = end - start === data.length ? data : await this.read({ offset: start, length: end - start });
      if (blocks !== data) data.copy(blocks, offset - start);
      await this.attempt(() =>
        end > this.device.sizeBytes ? Promise.reject(new Error('it has shrunk')) : this.device.write(start, blocks),
      );
    });
  }

  /** If it may, it leaves alone what is zero already, so that a sparse file stays sparse. */
  private async zero(range: Range, mayLeaveHole: boolean, client: Client): Promise<void> {
    for (const piece of piecesOf(range)) {
      if (client.isGone) throw new NbdError('ESHUTDOWN', 'the connection is closed');
      const zeros = ZEROS.subarray(0, piece.length);
      if (!mayLeaveHole || !zeros.equals(await this.read(piece))) await this.write(piece.offset, zeros);
    }
  }

  private attempt(transfer: () => Promise<void>, isFlush = false): Promise<void> {
    return transfer().catch((error: NodeJS.ErrnoException) => {
      const isFull = ['ENOSPC', 'EDQUOT', 'EFBIG'].includes(error.code ?? '');
      // A device that has been away, however briefly, may come back without what was in its cache.
      if (isFlush || !isFull) this.losses++;
      this.runtime.log.error({ cause: messageOf(error) }, 'the device failed');
      throw new NbdError(isFull ? 'ENOSPC' : 'EIO', messageOf(error));
    });
  }
}
