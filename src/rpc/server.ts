import { once } from 'node:events';
import { createServer, type AddressInfo } from 'node:net';
import { messageOf, Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import { deferred, type Deferred } from '../runtime/waiting.js';
import { Connection } from './connection.js';
import type { Program } from './message.js';

const MOST_CONNECTIONS = 4096;
const KEEPALIVE_AFTER_MS = 60_000;

export interface Address {
  readonly host: string;
  readonly port: number;
}

export const formatAddress = ({ host, port }: Address): string => `${host.includes(':') ? `[${host}]` : host}:${port}`;

/** ONC RPC on one TCP port. Between runs of the node it accepts connections, and lets their calls wait. */
export class RpcServer {
  private readonly server = createServer({
    allowHalfOpen: true,
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: KEEPALIVE_AFTER_MS,
  });
  private readonly connections = new Set<Connection>();
  private programs: readonly Program[] | undefined;
  private calls = 0;
  private idle: Deferred<void> | undefined;

  constructor(private readonly runtime: Runtime) {
    this.server.maxConnections = MOST_CONNECTIONS;
    this.server.on('connection', (socket) => {
      const connection = new Connection(runtime, socket, () => this.track());
      this.connections.add(connection);
      socket.on('close', () => this.connections.delete(connection));
      connection.serve(this.programs);
    });
  }

  /** Resolves to the address bound, which tells the port if 0 was asked for. */
  async listen(address: Address): Promise<Address> {
    try {
      await once(this.server.listen(address), 'listening');
    } catch (error) {
      throw new Refusal(`cannot listen on ${formatAddress(address)}: ${messageOf(error)}`);
    }
    this.server.on('error', (error) =>
      this.runtime.log.error({ cause: error.message }, 'could not accept a connection'),
    );
    return { host: address.host, port: (this.server.address() as AddressInfo).port };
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
    this.server.close();
  }

  private track(): () => void {
    this.calls++;
    return () => {
      if (--this.calls > 0) return;
      this.idle?.resolve();
      this.idle = undefined;
    };
  }
}
