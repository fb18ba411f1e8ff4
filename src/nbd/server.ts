import { createServer, type Server, type Socket } from 'node:net';
import { listen, plainAddress, SOCKET_OPTIONS } from '../runtime/network.js';
import type { Address, Certificates, Network } from '../runtime/network.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { NbdConnection } from './connection.js';
import type { Catalog } from './volume.js';

const MOST_CONNECTIONS = 2048;

export interface NbdServerOptions {
  readonly listen: Address;
  readonly allowed: readonly Network[];
  /** With these, every client must use TLS. */
  readonly certificates: Certificates | undefined;
}

/** NBD on one TCP port. While it has no catalog, it turns clients away. */
export class NbdServer {
  private readonly server: Server;
  private readonly connections = new Set<NbdConnection>();
  private readonly serving = new Set<Promise<void>>();
  private catalog: Catalog | undefined;

  constructor(
    private readonly runtime: Runtime,
    private readonly options: NbdServerOptions,
  ) {
    this.server = createServer({ ...SOCKET_OPTIONS, allowHalfOpen: true }, (socket) => this.accept(socket));
    this.server.maxConnections = MOST_CONNECTIONS;
  }

  /** Resolves to the address bound. */
  listen(): Promise<Address> {
    return listen(this.runtime, this.server, this.options.listen);
  }

  serve(catalog: Catalog): void {
    this.catalog = catalog;
  }

  /** Takes no new requests, and waits until those under way are answered and every volume is closed. */
  async drain(): Promise<void> {
    this.catalog = undefined;
    for (const connection of this.connections) connection.stop();
    await Promise.allSettled(this.serving);
  }

  hangUp(): void {
    this.catalog = undefined;
    for (const connection of this.connections) void connection.cutOff('the server hung up');
  }

  close(): void {
    this.hangUp();
    this.server.close();
  }

  private accept(socket: Socket): void {
    const { catalog, runtime, options } = this;
    const client = plainAddress(socket.remoteAddress);
    const isAllowed = client !== '' && options.allowed.some(({ matches }) => matches(client));
    if (!isAllowed) runtime.log.warn({ client }, 'refused an NBD client that is not in --nbd-allow');
    if (!isAllowed || !catalog) return void socket.destroy();
    const connection = new NbdConnection(runtime, socket);
    this.connections.add(connection);
    socket.on('close', () => this.connections.delete(connection));
    const served = connection.serve(catalog, options.certificates).finally(() => this.serving.delete(served));
    this.serving.add(served);
    inBackground(served);
  }
}
