import { EtcdInvalidAuthTokenError, KVClient, LeaseClient, MaintenanceClient, type IOptions } from 'etcd3';
import { ConnectionPool } from 'etcd3/lib/connection-pool.js';
import type { Certificates } from '../runtime/network.js';
import type { Method } from './wire.js';

const LOGIN_TIMEOUT_MS = 4000;

export interface EtcdAccess {
  readonly endpoints: readonly string[];
  readonly tls?: Certificates;
  readonly login?: { readonly username: string; readonly password: string };
}

type Policy = NonNullable<NonNullable<IOptions['faultHandling']>['global']>;
type Connection = Parameters<Parameters<ConnectionPool['withConnection']>[1]>[0];
type Stream = NodeJS.EventEmitter & { write(request: unknown): void; end(request: unknown): void; cancel(): void };

/** etcd3's own policies resend, so a transaction that committed could come back as one that failed. */
const SEND_ONCE = { execute: async (call: () => Promise<unknown>) => call() } as unknown as Policy;

export const within = (timeoutMs: number): { deadline: number } => ({ deadline: Date.now() + timeoutMs });

/** One member of an etcd cluster, reached through etcd3's connections, TLS and login. */
export class Member {
  readonly kv: KVClient;
  readonly leases: LeaseClient;
  readonly maintenance: MaintenanceClient;
  private readonly pool: ConnectionPool;

  constructor(
    readonly endpoint: string,
    { tls, login }: EtcdAccess,
  ) {
    this.pool = new ConnectionPool({
      hosts: endpoint,
      // With no root certificate, gRPC trusts the system's.
      credentials: tls && { rootCertificate: tls.ca!, certChain: tls.cert, privateKey: tls.key },
      auth: login && { ...login, callOptions: () => within(LOGIN_TIMEOUT_MS) },
      faultHandling: { global: SEND_ONCE, host: () => SEND_ONCE },
      grpcOptions: {
        'grpc.max_receive_message_length': -1,
        // etcd hangs up on a client that pings more often than every 5 s.
        'grpc.keepalive_time_ms': 6000,
        'grpc.keepalive_timeout_ms': 3000,
        'grpc.initial_reconnect_backoff_ms': 100,
        'grpc.max_reconnect_backoff_ms': 500,
        'grpc.enable_retries': 0,
        'grpc.enable_http_proxy': 0,
        'grpc.enable_channelz': 0,
      },
    });
    this.kv = new KVClient(this.pool);
    this.leases = new LeaseClient(this.pool);
    this.maintenance = new MaintenanceClient(this.pool);
  }

  async unary<Request, Response>(
    { path, encode, decode }: Method<Request, Response>,
    request: Request,
    timeoutMs: number,
  ): Promise<Response> {
    try {
      return await this.withLeader(
        ({ client, metadata }) =>
          new Promise<Response>((resolve, reject) => {
            client.makeUnaryRequest(path, encode, decode, request, metadata, within(timeoutMs), (error, response) =>
              error ? reject(error) : resolve(response!),
            );
          }),
      );
    } catch (error) {
      if (error instanceof EtcdInvalidAuthTokenError) await this.renewLogin(timeoutMs);
      throw error;
    }
  }

  stream<Request, Response>(
    { path, encode, decode }: Method<Request, Response>,
    timeoutMs = Infinity,
  ): Promise<Stream> {
    return this.withLeader(({ client, metadata }) =>
      client.makeBidiStreamRequest(path, encode, decode, metadata, within(timeoutMs)),
    );
  }

  /** Only etcd3's own plain calls replace a token that has expired. */
  async renewLogin(timeoutMs: number): Promise<void> {
    await this.kv.range({ key: Buffer.of(0) }, within(timeoutMs));
  }

  close(): void {
    this.pool.close();
  }

  /** Makes a member that has lost its leader fail the call or stream, where it would go quiet. */
  private withLeader<T>(call: (connection: Connection) => Promise<T> | T): Promise<T> {
    return this.pool.withConnection('KV', (connection) => {
      connection.metadata.set('hasleader', 'true');
      return call(connection);
    });
  }
}
