import { createHash } from 'node:crypto';
import { hostname } from 'node:os';
import { linuxHost, type Host } from '../cluster/host.js';
import type { EtcdAccess } from '../etcd/member.js';
import { Gateway } from '../gateway/gateway.js';
import { NbdServer, type NbdServerOptions } from '../nbd/server.js';
import { formatAddress } from '../runtime/network.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { ending } from '../runtime/waiting.js';
import type { Device } from '../storage/device.js';
import { withDevice } from '../storage/file-device.js';
import { withEtcd } from './connect.js';
import { announceReady, SERVING } from './readiness.js';

export interface GatewayOptions extends NbdServerOptions {
  readonly access: EtcdAccess;
  readonly devicePath: string;
  readonly readOnly: boolean;
}

/** Runs a gateway until `stop` aborts. */
export function runGateway(runtime: Runtime, options: GatewayOptions, stop: AbortSignal): Promise<void> {
  return withEtcd(options.access, (etcd) => {
    const serve = async (device: Device): Promise<void> => {
      const host = await linuxHost();
      const server = new NbdServer(runtime, options);
      const address = formatAddress(await server.listen());
      const gateway = new Gateway(runtime, { etcd, device, id: identity(host, address), readOnly: options.readOnly });
      inBackground(gateway.patrol());
      server.serve(gateway);
      runtime.log.info({ address }, SERVING);
      announceReady(runtime);
      await ending(stop);
      await server.drain();
      server.close();
    };
    return withDevice(options.devicePath, serve, { exclusive: true });
  });
}

/**
 * A process keeps its port until its last write has completed, even if it is killed. So a gateway that has the address
 * of an earlier one, on the same machine, may vouch for that one's writes too.
 */
function identity(host: Host, address: string): string {
  const { machine, boot } = host.process;
  return createHash('sha256')
    .update(`${hostname()} ${machine || boot} ${address}`)
    .digest('hex')
    .slice(0, 32);
}
