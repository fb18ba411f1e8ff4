import { hash } from 'node:crypto';
import type { Key } from '../etcd/etcd.js';
import { FILE_LOCKS, type Ino } from '../meta/keys.js';
import type { Transport } from '../rpc/addresses.js';
import { END, type Range } from './ranges.js';

/** Which kernel a loopback address stands for. */
export interface LocalHost {
  readonly machine: string;
  readonly boot: string;
}

/** A process or an open file on a client. Texts have their bytes one to a character. */
export interface Owner {
  /** The address that its calls come from. */
  readonly client: string;
  /** Only for a loopback address, which every host has. */
  readonly host?: LocalHost | undefined;
  /** What the client calls itself. */
  readonly name: string;
  /** NLM's `oh`, in hex. */
  readonly handle: string;
  /** Undefined for the owner of a share. */
  readonly svid?: number | undefined;
}

/** The way back to a client. */
export interface WayBack {
  readonly transport: Transport;
  /** The address that the client called, and so the only one that it takes an answer from. */
  readonly called: string;
  /** The port that it called from. */
  readonly port: number;
  /** It uses the `_MSG` procedures. */
  readonly isAsync: boolean;
}

/** A blocked request. */
export interface Wait extends Range {
  readonly id: string;
  readonly sinceMs: number;
  /** The client knows its file only by this handle, here in hex. */
  readonly file: string;
  readonly route: WayBack;
  /** The first node to see to it. */
  readonly node: string;
  /**
   * Once set, the range keeps others out, but the client may not know of it yet. A refusal of the one call made while
   * it is `offered` proves that the client does not have it. Once it is `repeated`, a refusal proves nothing: a client
   * that took the first call refuses the second.
   */
  readonly grant?: 'offered' | 'repeated' | undefined;
}

/** Each is 1 for reading plus 2 for writing. */
export interface Share {
  readonly access: number;
  readonly deny: number;
}

/** All that one owner has on one file. It is one key's value. */
export interface Holding {
  readonly owner: Owner;
  /** The client's NSM state at its last monitored request, which changes when it reboots. */
  readonly state?: number | undefined;
  readonly held: readonly Range[];
  readonly waits: readonly Wait[];
  readonly share?: Share | undefined;
}

export const nothingFor = (owner: Owner): Holding => ({ owner, held: [], waits: [] });
/** In the units of the limits. */
export const sizeOf = ({ held, waits, share }: Holding): number => held.length + waits.length + (share ? 1 : 0);
/** What keeps other owners out. */
export const rangesOf = ({ held, waits }: Holding): Range[] => [...held, ...waits.filter(({ grant }) => grant)];

/** The same on every file. */
export function idOf({ client, host, name, handle, svid }: Owner): string {
  return hash('sha256', JSON.stringify([client, host?.boot, name, handle, svid])).slice(0, 32);
}

export const fileKeys = (ino: Ino): Key => `${FILE_LOCKS}${ino}/`;
export const holdingKey = (ino: Ino, ownerId: string): Key => fileKeys(ino) + ownerId;
/** Every change to a file's locks compares and writes this key. */
export const guardKey = (ino: Ino): Key => `${fileKeys(ino)}guard`;

export function encodeHolding(holding: Holding): Buffer {
  return Buffer.from(JSON.stringify(holding, (_, value: unknown) => (typeof value === 'bigint' ? `${value}` : value)));
}

export function decodeHolding(value: Buffer): Holding {
  const holding = JSON.parse(value.toString(), (field, text: string) =>
    field === 'start' || field === 'end' ? BigInt(text) : text,
  ) as Holding;
  const { owner, held, waits } = holding;
  const texts = [
    owner.client,
    owner.name,
    owner.handle,
    ...waits.flatMap(({ id, file, route }) => [id, file, route.called]),
  ];
  const isSound =
    texts.every((text) => typeof text === 'string') &&
    [...held, ...waits].every(({ start, end }) => 0n <= start && start < end && end <= END) &&
    waits.every(({ route: { port } }) => port > 0 && port === (port & 0xffff)) &&
    (owner.svid === undefined || owner.svid === owner.svid >>> 0);
  if (!isSound) throw new Error('not a record of locks');
  return holding;
}
