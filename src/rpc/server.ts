import { once } from 'node:events';
import { createServer, type AddressInfo, type Server, type Socket } from 'node:net';
import { messageOf, Refusal } from '../runtime/refusal.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { deferred, repeat, type Deferred } from '../runtime/waiting.js';
import { Connection, type Owner } from './connection.js';
import type { Program } from './message.js';

const MOST_CONNECTIONS = 4096;
const KEEPALIVE_AFTER_MS = 60_000;
const BEAT_MS = 100;
/** A process that misses its beats for this long was busy, or frozen. */
const BUSY_MS = 150;
const FROZEN_MS = 500;
/** A connection accepted this soon after a freeze may have been made during it. */
const ACCEPT_QUEUE_MS = 1000;

export interface Address {
  readonly host: string;
  readonly port: number;
}

export const formatAddress = ({ host, port }: Address): string => `${host.includes(':') ? `[${host}]` : host}:${port}`;

/** ONC RPC on one TCP port. Between runs of the node it accepts connections, and lets their calls wait. */
export class RpcServer implements Owner {
  private server: Server | undefined;
  private readonly connections = new Set<Connection>();
  private programs: readonly Program[] | undefined;
  private calls = 0;
  private idle: Deferred<void> | undefined;
  private beatMs: number;
  private freeze = { sinceMs: -Infinity, endMs: -Infinity };

  constructor(private readonly runtime: Runtime) {
    this.beatMs = runtime.clock.monotonicMs();
    inBackground(repeat(runtime, BEAT_MS, () => void this.beat()));
  }

  /** Resolves to the address bound, which tells the port if 0 was asked for. */
  async listen(address: Address): Promise<Address> {
    const options = { allowHalfOpen: true, noDelay: true, keepAlive: true, keepAliveInitialDelay: KEEPALIVE_AFTER_MS };
    const server = (this.server = createServer(options, (socket) => this.accept(socket)));
    server.maxConnections = MOST_CONNECTIONS;
    try {
      await once(server.listen(address), 'listening');
    } catch (error) {
      throw new Refusal(`cannot listen on ${formatAddress(address)}: ${messageOf(error)}`);
    }
    server.on('error', (error) => this.runtime.log.error({ cause: error.message }, 'could not accept a connection'));
    return { host: address.host, port: (server.address() as AddressInfo).port };
  }

  accept(socket: Socket): void {
    const nowMs = this.beat();
    const connection = new Connection(this.runtime, socket, this);
    if (nowMs - this.freeze.endMs < ACCEPT_QUEUE_MS) connection.backlog.stalled(this.freeze.sinceMs, nowMs);
    this.connections.add(connection);
    socket.on('close', () => this.connections.delete(connection));
    connection.serve(this.programs);
  }

  beat(): number {
    const sinceMs = this.beatMs;
    const nowMs = (this.beatMs = this.runtime.clock.monotonicMs());
    if (nowMs - sinceMs > FROZEN_MS) {
      this.freeze = { sinceMs, endMs: nowMs };
      for (const { backlog } of this.connections) backlog.stalled(sinceMs, nowMs);
    } else if (nowMs - sinceMs > BUSY_MS) {
      for (const { backlog } of this.connections) backlog.unwatched(nowMs);
    }
    return nowMs;
  }

  serve(programs: readonly Program[] | undefined): void {
    this.programs = programs;
    for (const connection of this.connections) connection.serve(programs);
  }

  /** Takes no new calls, and waits until those under way are answered. */
  async drain(): Promise<void> {
    this.serve(undefined);
    if (this.calls > 0) await (this.idle ??= deferred()).promise;
  }

  /** Closes every connection, which discards the calls that they hold. */
  hangUp(): void {
    this.serve(undefined);
    for (const connection of this.connections) connection.close();
  }

  close(): void {
    this.hangUp();
    this.server?.close();
  }

  track(): () => void {
    this.calls++;
    return () => {
      if (--this.calls > 0) return;
      this.idle?.resolve();
      this.idle = undefined;
    };
  }
}
