import { messageOf } from '../runtime/refusal.js';
import { Rounds } from '../runtime/rounds.js';
import type { Runtime } from '../runtime/runtime.js';
import { backOff, deferred, type Deferred } from '../runtime/waiting.js';
import { BLOCK_BYTES, blockCeil } from './blocks.js';
import type { Device } from './device.js';

/** How long a read must keep failing, while the label can be read, for its blocks to count as bad. */
const BAD_BLOCK_MS = 30_000;
const ATTEMPTS_PER_WARNING = 40;
const MOST_JOINED_BYTES = 32 << 10;
const MOST_JOINT_BYTES = 256 << 10;
const ZEROS = Buffer.alloc(BLOCK_BYTES);

/** Writes that wait to go as one. */
interface Joint {
  readonly parts: Buffer[];
  bytes: number;
  readonly written: Deferred<void>;
}

/** A transfer that waiting will not mend: a sparse file or thin volume has no room, or a block is bad. */
export class DiskError extends Error {
  constructor(
    readonly full: boolean,
    message: string,
  ) {
    super(message);
  }
}

/** The device as one run of a node uses it: an outage stalls, and one flush serves all who wait. */
export class Disk {
  private readonly flushes = new Rounds(() => this.flushOnce());
  private readonly writes = new Set<Promise<void>>();
  /** By where they end on the device. */
  private readonly joints = new Map<number, Joint>();
  private failedFlushes = 0;

  constructor(
    private readonly runtime: Runtime,
    private readonly device: Device,
    /** Called, before any waiter resumes, when unflushed writes may have been lost. */
    private readonly onLoss: () => void,
  ) {
    device.onLoss?.(onLoss);
  }

  read(offsetBytes: number, target: Buffer): Promise<void> {
    return this.persist(() => this.device.read(offsetBytes, target), BAD_BLOCK_MS);
  }

  /** Small writes of one turn of the event loop that follow each other on the device go as one. */
  write(offsetBytes: number, data: Buffer): Promise<void> {
    if (data.length > MOST_JOINED_BYTES) return this.writeNow(offsetBytes, data);
    let joint = this.joints.get(offsetBytes);
    this.joints.delete(offsetBytes);
    if (!joint || joint.bytes >= MOST_JOINT_BYTES) {
      const fresh: Joint = (joint = { parts: [], bytes: 0, written: deferred() });
      this.runtime.clock.soon(() => this.writeJoint(offsetBytes, fresh));
    }
    const paddingBytes = blockCeil(data.length) - data.length;
    joint.parts.push(data);
    if (paddingBytes > 0) joint.parts.push(ZEROS.subarray(0, paddingBytes));
    joint.bytes += data.length + paddingBytes;
    this.joints.set(offsetBytes + data.length + paddingBytes, joint);
    return joint.written.promise;
  }

  /** Afterwards every write that had completed is durable, or `onLoss` has been called. */
  flush(): Promise<void> {
    return this.flushes.join();
  }

  /** Once the runtime has ended, waits until none of its writes can still reach the device. */
  async drain(): Promise<void> {
    await Promise.allSettled(this.writes);
  }

  private writeJoint(offsetBytes: number, joint: Joint): void {
    const { parts, bytes, written } = joint;
    if (this.joints.get(offsetBytes + bytes) === joint) this.joints.delete(offsetBytes + bytes);
    written.resolve(this.writeNow(offsetBytes, parts.length === 1 ? parts[0]! : Buffer.concat(parts, bytes)));
  }

  private async writeNow(offsetBytes: number, data: Buffer): Promise<void> {
    // A device may refuse writes for a while and still be read, as in a path failover.
    const write = this.persist(() => this.device.write(offsetBytes, data), Infinity);
    this.writes.add(write);
    try {
      await write;
    } finally {
      this.writes.delete(write);
    }
  }

  private async flushOnce(): Promise<void> {
    this.runtime.signal.throwIfAborted();
    try {
      await this.device.flush();
      this.failedFlushes = 0;
    } catch (error) {
      this.runtime.signal.throwIfAborted();
      this.runtime.log.error({ cause: messageOf(error) }, 'a flush failed; clients will resend their unstable writes');
      this.onLoss();
      await backOff(this.runtime, this.failedFlushes++);
    }
  }

  private async persist(transfer: () => Promise<void>, badAfterMs: number): Promise<void> {
    const { clock } = this.runtime;
    for (let attempt = 0, failingAloneSinceMs: number | undefined; ; attempt++) {
      this.runtime.signal.throwIfAborted();
      try {
        return await transfer();
      } catch (error) {
        this.runtime.signal.throwIfAborted();
        const { code } = error as NodeJS.ErrnoException;
        if (code === 'ENOSPC' || code === 'EDQUOT') throw new DiskError(true, messageOf(error));
        failingAloneSinceMs = (await this.answers()) ? (failingAloneSinceMs ?? clock.monotonicMs()) : undefined;
        // A device that has been away, however briefly, may come back without what was in its cache.
        if (attempt === 0 || failingAloneSinceMs === undefined) this.onLoss();
        if (clock.monotonicMs() - (failingAloneSinceMs ?? Infinity) >= badAfterMs)
          throw new DiskError(false, messageOf(error));
        if (attempt % ATTEMPTS_PER_WARNING === 0)
          this.runtime.log.warn({ cause: messageOf(error) }, 'waiting for the device');
        await backOff(this.runtime, attempt);
      }
    }
  }

  private answers(): Promise<boolean> {
    return this.device.read(0, Buffer.alloc(BLOCK_BYTES)).then(
      () => true,
      () => false,
    );
  }
}
