import { Etcd3, GRPCDeadlineExceededError, type IOptions, type IWatchResponse } from 'etcd3';
import { messageOf } from '../runtime/refusal.js';
import { EtcdError, isFault } from './etcd.js';
import type {
  Etcd,
  EtcdFault,
  Get,
  LeaseId,
  Page,
  Revision,
  Txn,
  TxnResult,
  WatchEvent,
  WatchRequest,
} from './etcd.js';
import { keyBytes, keyValue, rangeRequest, toRevision, txnRequest, txnResult, watchEvent } from './wire.js';

/** Short, to leave a silent member quickly. It doubles while calls run out of time, so a slow etcd still works. */
const LEAST_TIMEOUT_MS = 1000;
const MOST_TIMEOUT_MS = 16_000;

export interface EtcdAccess {
  readonly endpoints: readonly string[];
  readonly tls?: { readonly ca?: Buffer; readonly cert?: Buffer; readonly key?: Buffer };
  readonly login?: { readonly username: string; readonly password: string };
}

const FAULTS: readonly (readonly [RegExp, EtcdFault])[] = [
  [/required revision has been compacted/, 'compacted'],
  [/requested lease not found/, 'no-lease'],
  [/too many operations|request is too large|duplicate key given|received message larger than max/, 'invalid'],
];

type Policy = NonNullable<NonNullable<IOptions['faultHandling']>['global']>;
type CallOptions = NonNullable<Parameters<Etcd3['kv']['txn']>[1]>;
type Interceptor = NonNullable<CallOptions['interceptors']>[number];

/** etcd3's own policies resend, so a transaction that committed could come back as one that failed. */
const SEND_ONCE = { execute: async (call: () => Promise<unknown>) => call() } as unknown as Policy;

/** Makes a member that has lost its leader fail its calls and streams, where it would go quiet. */
const requireLeader: Interceptor = (options, nextCall) => {
  const call = nextCall(options);
  const start = call.start.bind(call);
  call.start = (metadata, listener) => {
    metadata.set('hasleader', 'true');
    start(metadata, listener);
  };
  return call as ReturnType<Interceptor>;
};

const interceptors = [requireLeader];
const within = (timeoutMs: number): CallOptions => ({ interceptors, deadline: Date.now() + timeoutMs });

function connect(endpoint: string, { tls, login }: EtcdAccess): Etcd3 {
  return new Etcd3({
    hosts: endpoint,
    // With no root certificate, gRPC trusts the system's.
    credentials: tls && { rootCertificate: tls.ca!, certChain: tls.cert, privateKey: tls.key },
    auth: login && { ...login, callOptions: () => within(4 * LEAST_TIMEOUT_MS) },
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
}

/** Real etcd. It stays with one member until that one fails a call, then moves to the next. */
export class EtcdClient implements Etcd {
  private readonly members: readonly Etcd3[];
  private current = 0;
  private timeoutMs = LEAST_TIMEOUT_MS;

  constructor(access: EtcdAccess) {
    this.members = access.endpoints.map((endpoint) => connect(endpoint, access));
  }

  async get(request: Get): Promise<Page> {
    const { header, kvs, more } = await this.call(({ kv }) => kv.range(rangeRequest(request), within(this.timeoutMs)));
    return { revision: toRevision(header.revision), found: kvs.map(keyValue), more };
  }

  async txn(request: Txn): Promise<TxnResult> {
    return txnResult(await this.call(({ kv }) => kv.txn(txnRequest(request), within(this.timeoutMs))));
  }

  async watch(
    { key, end, from, withPrevious }: WatchRequest,
    deliver: (events: readonly WatchEvent[]) => void,
    signal: AbortSignal,
  ): Promise<never> {
    // A stream never renews its login token; a plain call does.
    await this.get({ op: 'get', key });
    const stream = await this.call(({ watchClient }) => watchClient.watch({ interceptors }));
    const cancel = (): void => stream.cancel();
    signal.addEventListener('abort', cancel);
    try {
      signal.throwIfAborted();
      const create_request = {
        key: keyBytes(key),
        range_end: keyBytes(end),
        start_revision: from,
        prev_kv: withPrevious,
      };
      stream.write({ create_request });
      return await this.call(
        () =>
          new Promise<never>((_, reject) => {
            stream.on('error', reject).on('end', () => reject(new Error('the watch ended')));
            stream.on('data', (response: IWatchResponse) => {
              if (response.compact_revision !== '0')
                reject(new EtcdError('compacted', 'the watch is behind compaction'));
              else if (response.canceled) reject(new Error(`the watch was cancelled: ${response.cancel_reason}`));
              else if (!signal.aborted) deliver(response.events.map(watchEvent));
            });
          }),
      );
    } finally {
      signal.removeEventListener('abort', cancel);
      (stream as unknown as NodeJS.EventEmitter).removeAllListeners('data');
      cancel();
    }
  }

  async grantLease(ttlSeconds: number): Promise<LeaseId> {
    const { ID } = await this.call(({ leaseClient }) =>
      leaseClient.leaseGrant({ TTL: ttlSeconds }, within(this.timeoutMs)),
    );
    return ID as LeaseId;
  }

  renewLease(lease: LeaseId, timeoutMs: number): Promise<boolean> {
    return this.call(async ({ leaseClient }) => {
      const stream = await leaseClient.leaseKeepAlive(within(timeoutMs));
      return new Promise((resolve, reject) => {
        stream.on('error', reject).on('end', () => reject(new Error('the renewal got no answer')));
        stream.on('data', ({ TTL }) => resolve(Number(TTL) > 0));
        stream.write({ ID: lease });
        stream.end();
      });
    });
  }

  async revokeLease(lease: LeaseId): Promise<void> {
    try {
      await this.call(({ leaseClient }) => leaseClient.leaseRevoke({ ID: lease }, within(this.timeoutMs)));
    } catch (error) {
      if (!isFault(error, 'no-lease')) throw error;
    }
  }

  async compact(revision: Revision): Promise<void> {
    await this.call(({ kv }) => kv.compact({ revision }, within(this.timeoutMs)));
  }

  async usedBytes(): Promise<number> {
    const status = await this.call(({ maintenance }) => maintenance.status(within(this.timeoutMs)));
    return Number(status.dbSizeInUse);
  }

  close(): void {
    for (const member of this.members) member.close();
  }

  private async call<T>(send: (member: Etcd3) => Promise<T>): Promise<T> {
    const index = this.current;
    const { timeoutMs } = this;
    const sentMs = performance.now();
    try {
      const answer = await send(this.members[index]!);
      if (performance.now() - sentMs < timeoutMs / 4) this.timeoutMs = Math.max(LEAST_TIMEOUT_MS, timeoutMs / 2);
      return answer;
    } catch (error) {
      if (error instanceof EtcdError) throw error;
      const message = messageOf(error);
      const fault = FAULTS.find(([pattern]) => pattern.test(message))?.[1] ?? 'unsure';
      if (error instanceof GRPCDeadlineExceededError) this.timeoutMs = Math.min(MOST_TIMEOUT_MS, timeoutMs * 2);
      if (fault === 'unsure' && this.current === index) this.current = (index + 1) % this.members.length;
      throw new EtcdError(fault, message);
    }
  }
}
