import type { Socket } from 'node:net';
import { plainAddress } from '../runtime/network.js';
import { crash, Ended, type Runtime } from '../runtime/runtime.js';
import { deferred, type Deferred } from '../runtime/waiting.js';
import { Backlog } from './backlog.js';
import { answer, type Exchange, type Peer, type Program } from './message.js';
import { FramingError, markRecord, RecordReader } from './record-marking.js';

/** A 1 MiB transfer and its headers. */
const MOST_RECORD_BYTES = (1 << 20) + 4096;
/** Past any of these, the client's calls wait in its socket. */
const MOST_CALLS = 128;
const MOST_CALL_BYTES = 32 << 20;
const MOST_REPLY_BYTES = 16 << 20;

export interface Owner {
  /** Counts a call until the returned function is called. */
  track(): () => void;
  /** Tells every connection if the process has been frozen, and returns the monotonic time. */
  beat(): number;
}

/** One client's socket. Its calls run side by side, and each is answered when it is done. */
export class Connection {
  readonly backlog = new Backlog();
  private readonly records = new RecordReader(MOST_RECORD_BYTES);
  private readonly peer: Peer;
  private programs: readonly Program[] | undefined;
  private calls = 0;
  private callBytes = 0;
  /** For large replies that are being made. */
  private reservedBytes = 0;
  private readonly reserving: { readonly bytes: number; readonly granted: Deferred<void> }[] = [];
  private corked = false;
  private hasSentAll = false;

  constructor(
    private readonly runtime: Runtime,
    private readonly socket: Socket,
    private readonly owner: Owner,
  ) {
    this.peer = {
      address: plainAddress(socket.remoteAddress),
      port: socket.remotePort ?? 0,
      transport: 'tcp',
      called: plainAddress(socket.localAddress),
      isGone: () => socket.destroyed,
    };
    socket.on('error', () => socket.destroy());
    socket.on('drain', () => this.pump()).on('close', () => this.pump());
    socket.on('end', () => {
      this.hasSentAll = true;
      this.pump();
    });
    socket.on('data', (chunk: Buffer) => {
      this.backlog.received(owner.beat());
      this.records.push(chunk);
      this.pump();
    });
  }

  /** With no programs, it takes no further calls. */
  serve(programs: readonly Program[] | undefined): void {
    this.programs = programs;
    this.pump();
  }

  close(): void {
    this.socket.destroy();
  }

  private get hasReplyRoom(): boolean {
    return this.reservedBytes + this.socket.writableLength < MOST_REPLY_BYTES;
  }

  private pump(): void {
    const { socket, backlog } = this;
    const programs = socket.destroyed ? undefined : this.programs;
    const nowMs = this.owner.beat();
    this.grantReservations();
    try {
      while (
        programs &&
        this.calls < MOST_CALLS &&
        this.callBytes < MOST_CALL_BYTES &&
        socket.writableLength < MOST_REPLY_BYTES
      ) {
        backlog.reading(nowMs);
        const record = this.records.next();
        if (record) void this.handle(programs, record, nowMs);
        else return void (this.hasSentAll && this.calls === 0 ? socket.end() : socket.resume());
      }
      backlog.paused(nowMs);
      socket.pause();
    } catch (error) {
      this.fail(error);
    }
  }

  private grantReservations(): void {
    // A node that is stopping does not wait for a client that is not reading.
    while (this.reserving.length > 0 && (this.hasReplyRoom || !this.programs || this.socket.destroyed)) {
      const { bytes, granted } = this.reserving.shift()!;
      if (this.hasReplyRoom && !this.socket.destroyed) granted.resolve();
      else granted.reject(new Ended('its reply had no room'));
      this.reservedBytes += bytes;
    }
  }

  private async handle(programs: readonly Program[], record: Buffer, arrivedMs: number): Promise<void> {
    const untrack = this.owner.track();
    let reserved = 0;
    const exchange: Exchange = {
      peer: this.peer,
      stalledSinceMs: () => {
        this.owner.beat();
        return this.backlog.stalledSinceMs(arrivedMs);
      },
      reserve: (bytes) => this.reserve((reserved = bytes)),
    };
    this.calls++;
    this.callBytes += record.length;
    try {
      this.send((await answer(this.runtime, programs, exchange, record)).parts());
    } catch (error) {
      this.fail(error);
    }
    this.calls--;
    this.callBytes -= record.length;
    this.reservedBytes -= reserved;
    untrack();
    this.pump();
  }

  private reserve(bytes: number): Promise<void> {
    const granted = deferred<void>();
    this.reserving.push({ bytes, granted });
    this.grantReservations();
    return granted.promise;
  }

  /** The replies of one turn of the event loop leave in one write. */
  private send(parts: readonly Buffer[]): void {
    const { socket } = this;
    if (socket.destroyed) return;
    if (!this.corked) {
      this.corked = true;
      socket.cork();
      process.nextTick(() => {
        this.corked = false;
        socket.uncork();
      });
    }
    markRecord(parts);
    for (const part of parts) if (part.length > 0) socket.write(part);
  }

  /** A call with no known outcome gets no answer: the client connects again and resends it under the same XID. */
  private fail(error: unknown): void {
    if (!(error instanceof FramingError || error instanceof Ended)) return crash(error);
    if (!this.socket.destroyed)
      this.runtime.log.warn({ client: this.peer.address, cause: error.message }, 'closed a connection');
    this.close();
  }
}
