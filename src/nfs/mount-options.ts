import { isWildcard } from '../rpc/addresses.js';
import type { Address } from '../runtime/network.js';

/** Only a node on this port makes itself known on the portmapper's. */
export const NFS_PORT = 2049;

/**
 * What a Linux client gives to `mount -o`, on the node's own host or another. The kernel finds NLM only through the
 * portmapper, so with a node that is not announced there, its locks stay on the client.
 */
export function mountOptions({ host, port }: Address, isAnnounced = port === NFS_PORT): string {
  if (isAnnounced) return 'vers=3';
  return `vers=3,${host.includes(':') && !isWildcard(host) ? 'proto=tcp6' : 'tcp'},port=${port},mountport=${port},nolock`;
}

/** The address by which a node's own host reaches it. */
export const localAddress = ({ host, port }: Address): Address => ({
  host: isWildcard(host) ? '127.0.0.1' : host,
  port,
});

/** What `mount` takes as the source. */
export const mountSource = ({ host }: Address, path: string): string =>
  `${host.includes(':') ? `[${host}]` : host}:${path}`;
