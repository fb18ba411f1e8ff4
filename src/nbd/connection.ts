import type { Socket } from 'node:net';
import { plainAddress, type Certificates } from '../runtime/network.js';
import { crash, Ended, type Runtime } from '../runtime/runtime.js';
import { deferred, type Deferred } from '../runtime/waiting.js';
import { Channel } from './channel.js';
import { carryOut, nameOf, type Payload, type Request } from './commands.js';
import { u64At } from './fields.js';
import * as nbd from './protocol.js';
import { Command, Disconnected, NbdError } from './protocol.js';
import { encodeReply } from './replies.js';
import { ServerHandshake, type Terms } from './server-handshake.js';
import type { Catalog, Client } from './volume.js';

const HANDSHAKE_MS = 30_000;
/** A request counts from its header until its reply has left. Past either limit, the next waits in the socket. */
const MOST_REQUESTS = 128;
const MOST_BYTES = 2 * nbd.MOST_PAYLOAD_BYTES;
const NO_DATA = Buffer.alloc(0);

/** One client's connection to a server. Its requests run side by side, and each is answered when it is done. */
export class NbdConnection implements Client {
  private readonly channel: Channel;
  private readonly address: string;
  private unanswered = 0;
  private unansweredBytes = 0;
  private room: Deferred<void> | undefined;
  private running = 0;
  private idle: Deferred<void> | undefined;
  private isInHandshake = true;
  private isStopping = false;

  constructor(
    private readonly runtime: Runtime,
    socket: Socket,
  ) {
    this.channel = new Channel(socket);
    this.address = plainAddress(socket.remoteAddress);
  }

  get isGone(): boolean {
    return this.channel.isClosed;
  }

  /** Resolves once the volume is closed. The last replies may still be leaving. */
  async serve(catalog: Catalog, certificates: Certificates | undefined): Promise<void> {
    const { channel } = this;
    const cancel = this.runtime.clock.after(HANDSHAKE_MS, () => channel.close('its handshake took too long'));
    let terms: Terms | undefined;
    try {
      terms = await new ServerHandshake(channel, this, catalog, certificates).run().finally(cancel);
      this.isInHandshake = false;
      if (terms) await this.readRequests(terms);
    } catch (error) {
      if (!(this.isStopping && error instanceof Disconnected)) this.fail(error);
    }
    await this.allDone();
    channel.end();
    await terms?.volume.close();
  }

  /** Takes no more requests, and lets those under way be answered. */
  stop(): void {
    this.isStopping = true;
    if (this.isInHandshake) this.channel.close();
    else this.channel.stopReading('the server is stopping');
    this.room?.resolve();
  }

  cutOff(why: string): Promise<void> {
    this.channel.close(why);
    return this.allDone();
  }

  private async readRequests(terms: Terms): Promise<void> {
    const { channel } = this;
    for (;;) {
      const header = await channel.read(nbd.REQUEST_BYTES);
      if (header.readUInt32BE() !== nbd.REQUEST_MAGIC) throw new Disconnected('it sent something that is no request');
      const [command, length] = [header.readUInt16BE(6), header.readUInt32BE(24)];
      if (command === Command.disconnect) return;
      const isWrite = command === Command.write;
      if (isWrite && length > nbd.MOST_PAYLOAD_BYTES) throw new Disconnected(`it sent a write of ${length} bytes`);
      const bytes = isWrite || command === Command.read ? Math.min(length, nbd.MOST_PAYLOAD_BYTES) : 0;
      while (!this.isStopping && (this.unanswered >= MOST_REQUESTS || this.unansweredBytes + bytes > MOST_BYTES))
        await (this.room = deferred()).promise;
      const { staging } = terms.volume;
      const staged = isWrite && staging && length <= staging.bufferBytes ? staging.takeIfIdle() : undefined;
      let answered: Promise<void> | undefined;
      try {
        const data = isWrite ? await channel.read(length, staged) : NO_DATA;
        // Nothing may start once `cutOff` has been called.
        if (this.isGone || this.isStopping) return;
        const [flags, cookie, offset] = [header.readUInt16BE(4), header.subarray(8, 16), u64At(header, 16)];
        answered = this.answer({ command, flags, cookie, offset, length, data }, terms, bytes);
      } finally {
        if (staged) void Promise.resolve(answered).then(() => staging?.giveBack(staged));
      }
    }
  }

  private async answer(request: Request, terms: Terms, bytes: number): Promise<void> {
    const { clock, meter } = this.runtime;
    const startMs = clock.monotonicMs();
    this.running++;
    this.unanswered++;
    this.unansweredBytes += bytes;
    let outcome: Payload | NbdError | void;
    try {
      outcome = await carryOut(request, terms);
      meter.answered('nbd', nameOf(request), clock.monotonicMs() - startMs);
    } catch (error) {
      outcome = error instanceof NbdError ? error : this.fail(error);
    }
    this.channel.send(encodeReply(request, outcome, terms.structured), () => {
      this.unanswered--;
      this.unansweredBytes -= bytes;
      this.room?.resolve();
    });
    if (--this.running > 0) return;
    this.idle?.resolve();
    this.idle = undefined;
  }

  private async allDone(): Promise<void> {
    if (this.running > 0) await (this.idle ??= deferred()).promise;
  }

  /** A request with no known outcome gets no answer. */
  private fail(error: unknown): void {
    if (!(error instanceof Disconnected || error instanceof Ended)) crash(error);
    else this.runtime.log.info({ client: this.address, cause: error.message }, 'an NBD connection ended');
    this.channel.close();
  }
}
