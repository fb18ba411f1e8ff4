import { isIPv6 } from 'node:net';
import { networkInterfaces, type NetworkInterfaceInfo } from 'node:os';
import type { Address } from '../runtime/network.js';

export type Transport = 'tcp' | 'udp';

export const isWildcard = (host: string | undefined): boolean => host === '0.0.0.0' || host === '::';
export const isLoopback = (host: string): boolean => host === '::1' || /^127(\.\d+){3}$/.test(host);

/** The addresses of this host that a wildcard stands for. One that needs a scope has it, as in `fe80::1%eth0`. */
export function addressesUnder(wildcard: string): NetworkInterfaceInfo[] {
  return Object.entries(networkInterfaces()).flatMap(([name, entries = []]) =>
    entries
      .filter(({ family }) => wildcard === '::' || family === 'IPv4')
      .map((entry) => (entry.scopeid ? { ...entry, address: `${entry.address}%${name}` } : entry)),
  );
}

/** rpcbind's name for a transport and an address family, such as `udp6`. */
export const netidOf = (transport: Transport, host: string): string => (isIPv6(host) ? `${transport}6` : transport);

/** A universal address is the host, then the two bytes of the port (RFC 5665). It has no place for a scope. */
export const universalAddress = ({ host, port }: Address): string =>
  `${host.replace(/%.*/, '')}.${port >> 8}.${port & 0xff}`;

/** 0 if the universal address has none. */
export function portOf(universal: string): number {
  const [, high = 0, low = 0] = /\.(\d{1,3})\.(\d{1,3})$/.exec(universal) ?? [];
  return ((Number(high) << 8) + Number(low)) & 0xffff;
}
