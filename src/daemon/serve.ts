import type { Fencer } from '../cluster/fencing.js';
import { linuxHost } from '../cluster/host.js';
import { localRoute } from '../cluster/route.js';
import type { EtcdAccess } from '../etcd/member.js';
import { CACHE_LIMITS } from '../meta/cache/cache.js';
import type { Format } from '../meta/format.js';
import { formatAddress } from '../runtime/network.js';
import { Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Device } from '../storage/device.js';
import { withDevice } from '../storage/file-device.js';
import { readLabel } from '../storage/label.js';
import { requireFormat, withEtcd } from './connect.js';
import type { Monitor } from './monitoring.js';
import { NfsService, type NfsOptions } from './nfs-service.js';
import { Node } from './node.js';
import type { Service } from './service.js';

export interface ServeOptions {
  readonly access: EtcdAccess;
  readonly devicePath: string;
  readonly node: string;
  readonly nfs: NfsOptions;
  readonly monitor: Monitor;
  readonly fencer: Fencer;
  readonly leaseTtlMs: number;
  readonly timeQueueMs: number;
  readonly etcdQuotaBytes: number;
  readonly scrubKeysPerSecond: number;
}

/** Runs a node on real etcd, a real device and a TCP port, until `stop` aborts. */
export function serve(runtime: Runtime, options: ServeOptions, stop: AbortSignal): Promise<void> {
  return withEtcd(options.access, async (etcd, found) => {
    const format = requireFormat(found, options.access);
    await withDevice(options.devicePath, async (device) => {
      await checkDevice(device, options.devicePath, format);
      const nfs = new NfsService(runtime, options.nfs);
      const services: Service[] = [nfs, options.monitor];
      try {
        await options.monitor.listen(runtime);
        const address = formatAddress(await nfs.listen());
        const host = await linuxHost();
        const parts = {
          ...options,
          etcd,
          route: localRoute(device, host),
          format,
          address,
          host,
          cacheLimits: CACHE_LIMITS,
        };
        await new Node(runtime, parts, services).serve(stop);
      } finally {
        for (const service of services) await service.close();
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
