import { networkInterfaces } from 'node:os';
import type { Revision } from '../etcd/etcd.js';
import { isWildcard } from '../rpc/addresses.js';
import { CallFailed, noneIfFailed, openStream, type Line } from '../rpc/client.js';
import { NULL_PROCEDURE, type Handler, type Program } from '../rpc/message.js';
import type { Address } from '../runtime/network.js';
import { TOKEN_BYTES, type Dial } from './peers.js';
import type { ReadLease } from './read-lease.js';

// The one call that nodes make to each other, on the NFS port: bool CONFIRM(opaque token[16], unsigned hyper revision).

/** From the range that RFC 5531 leaves to local use. */
const CONFIRM = { program: 0x2e7cf500, version: 1, procedure: 1 } as const;
const MOST_ADDRESSES = 16;

export function peerProgram(lease: Pick<ReadLease, 'confirm'>): Program {
  const handle: Handler = async ({ args }, reply) => {
    reply.bool(await lease.confirm(args.fixed(TOKEN_BYTES), args.uint64() as Revision));
  };
  return {
    name: 'peer',
    number: CONFIRM.program,
    version: CONFIRM.version,
    procedures: [NULL_PROCEDURE, { name: 'confirm', handle }],
  };
}

/** Where peers may find a server that is bound to `host`. */
export function reachableAt({ host, port }: Address): Address[] {
  if (!isWildcard(host)) return [{ host, port }];
  const own = Object.values(networkInterfaces())
    .flatMap((addresses) => addresses ?? [])
    .filter(({ family, internal, scopeid }) => !internal && !scopeid && (family === 'IPv4' || host === '::'))
    .map(({ address }) => address);
  return ['127.0.0.1', ...own].slice(0, MOST_ADDRESSES).map((address) => ({ host: address, port }));
}

/** Tries all of a reader's addresses at once, and keeps the first at which that very run answers. */
export const dialPeer: Dial = (runtime, { token, addresses }) => {
  const tokenBytes = Buffer.from(token, 'hex');
  let connection: Promise<Line | undefined> | undefined;

  const ask = (line: Line, revision: number): Promise<boolean> =>
    line.call({
      ...CONFIRM,
      write: (args) => args.fixed(tokenBytes).uint64(revision),
      read: (result) => result.bool(),
    });

  async function greet(address: Address): Promise<Line> {
    const line = await openStream(runtime, address);
    if (await ask(line, 0).catch(noneIfFailed)) return line;
    line.close();
    throw new CallFailed('the reader is not there');
  }

  async function connect(): Promise<Line | undefined> {
    const tries = addresses.map(greet);
    const first = await Promise.any(tries).catch(() => undefined);
    for (const tried of tries) tried.then((line) => line === first || line.close()).catch(() => undefined);
    return first;
  }

  function close(): void {
    void connection?.then((line) => line?.close());
    connection = undefined;
  }

  return {
    async confirm(revision) {
      const used = (connection ??= connect());
      const line = await used;
      const confirmed = (line && (await ask(line, revision).catch(noneIfFailed))) ?? false;
      if (!confirmed && connection === used) close();
      return confirmed;
    },
    close,
  };
};
