import type { Socket } from 'node:net';
import { Ended, type Runtime } from '../runtime/runtime.js';
import { answer, type Peer, type Program } from './message.js';
import { FramingError, markRecord, RecordReader } from './record-marking.js';

/** A 1 MiB transfer and its headers. */
export const MOST_RECORD_BYTES = (1 << 20) + 4096;
/** Past any of these, the client's calls wait in its socket. */
const MOST_CALLS = 128;
const MOST_CALL_BYTES = 32 << 20;
const MOST_UNSENT_BYTES = 8 << 20;

/** One client's socket. Its calls run side by side, and each is answered when it is done. */
export class Connection {
  private readonly records = new RecordReader(MOST_RECORD_BYTES);
  private readonly peer: Peer;
  private programs: readonly Program[] | undefined;
  private calls = 0;
  private callBytes = 0;
  private corked = false;
  private hasSentAll = false;

  constructor(
    private readonly runtime: Runtime,
    private readonly socket: Socket,
    /** Counts a call until the returned function is called. */
    private readonly track: () => () => void,
  ) {
    const address = (socket.remoteAddress ?? '').replace(/^::ffff:(?=.*\.)/, '');
    this.peer = { address, port: socket.remotePort ?? 0, isGone: () => socket.destroyed };
    socket.on('error', () => socket.destroy());
    socket.on('drain', () => this.pump());
    socket.on('end', () => {
      this.hasSentAll = true;
      this.pump();
    });
    socket.on('data', (chunk: Buffer) => {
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

  private get hasRoom(): boolean {
    return (
      this.calls < MOST_CALLS && this.callBytes < MOST_CALL_BYTES && this.socket.writableLength < MOST_UNSENT_BYTES
    );
  }

  private pump(): void {
    const { socket, programs } = this;
    try {
      while (programs && this.hasRoom && !socket.destroyed) {
        const record = this.records.next();
        if (record) void this.handle(programs, record);
        else return void (this.hasSentAll && this.calls === 0 ? socket.end() : socket.resume());
      }
      socket.pause();
    } catch (error) {
      this.fail(error);
    }
  }

  private async handle(programs: readonly Program[], record: Buffer): Promise<void> {
    const untrack = this.track();
    this.calls++;
    this.callBytes += record.length;
    try {
      this.send((await answer(programs, this.peer, record)).parts());
    } catch (error) {
      this.fail(error);
    }
    this.calls--;
    this.callBytes -= record.length;
    untrack();
    this.pump();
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
    // Anything else is a broken invariant, and what the node holds in memory can no longer be trusted.
    if (!(error instanceof FramingError || error instanceof Ended))
      return queueMicrotask(() => {
        throw error;
      });
    if (!this.socket.destroyed)
      this.runtime.log.warn({ client: this.peer.address, cause: error.message }, 'closed a connection');
    this.close();
  }
}
