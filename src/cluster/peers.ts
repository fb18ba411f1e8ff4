import type { Revision } from '../etcd/etcd.js';
import type { Address } from '../runtime/network.js';
import type { Runtime } from '../runtime/runtime.js';

export const LONGEST_READ_LEASE_MS = 1000;
export const TOKEN_BYTES = 16;

/** The value of `reader:<node>`, while that node may answer from its cache. It is empty once the node has stopped. */
export interface ReaderRecord {
  readonly leaseMs: number;
  /** In hex. Only that run and those who read etcd know it, so whoever else has an address now cannot confirm in its place. */
  readonly token: string;
  readonly addresses: readonly Address[];
}

/** Questions to one reader, one at a time. */
export interface PeerLine {
  /** True once the reader's cache shows `revision`. False if the reader cannot be reached. */
  confirm(revision: Revision): Promise<boolean>;
  close(): void;
}

/** How a reader is reached. Nothing depends on it but speed. */
export type Dial = (runtime: Runtime, reader: ReaderRecord) => PeerLine;

/** A damaged record stands for a reader that has the longest lease and cannot be asked. */
export function decodeReader(value: Buffer): ReaderRecord {
  const isAddress = ({ host, port }: Address): boolean =>
    typeof host === 'string' && port > 0 && port === port % 65_536;
  try {
    const record = JSON.parse(value.toString()) as ReaderRecord;
    const { leaseMs, token, addresses } = record;
    const isLease = typeof leaseMs === 'number' && leaseMs > 0 && leaseMs <= LONGEST_READ_LEASE_MS;
    if (isLease && Buffer.from(token, 'hex').length === TOKEN_BYTES && addresses.every(isAddress)) return record;
  } catch {
    // As below.
  }
  return { leaseMs: LONGEST_READ_LEASE_MS, token: '', addresses: [] };
}
