import type { Fencer } from '../cluster/fencing.js';
import { linuxHost } from '../cluster/host.js';
import type { EtcdAccess } from '../etcd/member.js';
import { CACHE_LIMITS } from '../meta/cache/cache.js';
import type { Format } from '../meta/format.js';
import type { Export } from '../nfs/exports.js';
import { formatAddress, RpcServer, type Address } from '../rpc/server.js';
import { Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Device } from '../storage/device.js';
import { withDevice } from '../storage/file-device.js';
import { readLabel } from '../storage/label.js';
import { requireFormat, withEtcd } from './connect.js';
import { Node } from './node.js';

export interface ServeOptions {
  readonly access: EtcdAccess;
  readonly devicePath: string;
  readonly node: string;
  readonly listen: Address;
  readonly exports: readonly Export[];
  readonly fencer: Fencer;
  readonly leaseTtlMs: number;
  readonly timeQueueMs: number;
  readonly etcdQuotaBytes: number;
}

/** Runs a node on real etcd, a real device and a TCP port, until `stop` aborts. */
export function serve(runtime: Runtime, options: ServeOptions, stop: AbortSignal): Promise<void> {
  return withEtcd(options.access, async (etcd, found) => {
    const format = requireFormat(found, options.access);
    await withDevice(options.devicePath, async (device) => {
      await checkDevice(device, options.devicePath, format);
      const server = new RpcServer(runtime);
      try {
        const address = formatAddress(await server.listen(options.listen));
        const parts = { ...options, etcd, device, format, address, host: await linuxHost(), cacheLimits: CACHE_LIMITS };
        await new Node(runtime, parts, server, options.exports).serve(stop);
      } finally {
        server.close();
      }
    });
  });
}

async function checkDevice(device: Device, path: string, { uuid, deviceBytes }: Format): Promise<void> {
  const label = await readLabel(device);
  if (label !== uuid) {
    const holds = label ? `belongs to filesystem ${label}` : 'has no EtcFS label';
    throw new Refusal(`wrong device: ${path} ${holds}, and etcd holds filesystem ${uuid}`);
  }
  if (device.sizeBytes < deviceBytes)
    throw new Refusal(`device ${path} has ${device.sizeBytes} bytes, and the filesystem needs ${deviceBytes}`);
}
