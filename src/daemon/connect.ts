import { EtcdClient } from '../etcd/client.js';
import type { EtcdAccess } from '../etcd/member.js';
import { EtcdError } from '../etcd/etcd.js';
import { fewTimes } from '../etcd/patience.js';
import { readFormat, type Format } from '../meta/format.js';
import { Refusal } from '../runtime/refusal.js';

/** The first try of a member may run out of time while gRPC is still connecting. */
const TRIES_PER_MEMBER = 3;

/** Runs `use` with etcd and the format that it holds, if any. A wrong endpoint is refused, not waited for. */
export async function withEtcd<T>(
  access: EtcdAccess,
  use: (etcd: EtcdClient, format: Format | undefined) => Promise<T>,
): Promise<T> {
  const etcd = new EtcdClient(access);
  try {
    return await use(etcd, await fewTimes(() => readFormat(etcd), access.endpoints.length * TRIES_PER_MEMBER));
  } catch (error) {
    throw error instanceof EtcdError
      ? new Refusal(`cannot use etcd at ${access.endpoints.join(',')}: ${error.message}`)
      : error;
  } finally {
    etcd.close();
  }
}

export function requireFormat(format: Format | undefined, { endpoints }: EtcdAccess): Format {
  if (!format) throw new Refusal(`etcd at ${endpoints.join(',')} holds no filesystem; run "etcfs init" first`);
  return format;
}
