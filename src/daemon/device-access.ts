import type { Host } from '../cluster/host.js';
import { localRoute, type Route } from '../cluster/route.js';
import { NbdRoute } from '../gateway/nbd-route.js';
import type { Format } from '../meta/format.js';
import type { NbdTarget } from '../nbd/client-handshake.js';
import { Disconnected, NbdError, OptionRefused } from '../nbd/protocol.js';
import { Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import { withDevice } from '../storage/file-device.js';
import { requireOwnDevice } from '../storage/label.js';

export interface DeviceAccess {
  /** As the operator gave it: a path or a URI. */
  readonly devicePath: string;
  readonly nbdTarget?: NbdTarget;
}

/** Runs `use` with the way to the filesystem's device, unless that is the wrong one. */
export async function withRoute(
  runtime: Runtime,
  { devicePath: name, nbdTarget: nbd }: DeviceAccess,
  { format, host }: { readonly format: Format; readonly host: Host },
  use: (route: Route) => Promise<void>,
): Promise<void> {
  if (nbd) return use(await NbdRoute.find(runtime, nbd, format, name).catch(refusingNbd(name)));
  return withDevice(name, async (device) => {
    await requireOwnDevice(device, name, format);
    await use(localRoute(device, host));
  });
}

/** Before a node serves, a fault of the NBD server is the operator's to put right. */
export const refusingNbd =
  (uri: string) =>
  (error: NodeJS.ErrnoException): never => {
    const isServers = error instanceof Disconnected || error instanceof OptionRefused || error instanceof NbdError;
    if (!isServers && !error.syscall && !(error instanceof AggregateError)) throw error;
    const hint = error.code === 'EPERM' ? '; if it is a gateway, does it use the same etcd?' : '';
    throw new Refusal(`cannot use device ${uri}: ${error.message || error.code}${hint}`);
  };
