import type { Command } from 'commander';
import { BARE_MONITOR, type Monitor } from '../daemon/monitor.js';
import { EtcdClient } from '../etcd/client.js';
import type { Address } from '../runtime/network.js';
import { etcdAccess, type EtcdOptions } from './etcd-options.js';
import { option } from './program.js';
import * as values from './values.js';

export interface MonitoringFlags {
  readonly metricsAddr?: Address;
}

export function addMonitoringOptions(command: Command): void {
  command.addOption(
    option('--metrics-addr <host:port>', 'where to serve /metrics, /healthz and /readyz', values.address),
  );
}

export async function monitorFor(
  flags: MonitoringFlags & EtcdOptions & { readonly etcdQuota: number },
): Promise<Monitor> {
  const { metricsAddr: address, etcdQuota: etcdQuotaBytes } = flags;
  if (!address) return BARE_MONITOR;
  // prom-client is slow to load, and most commands have no use for it.
  const { MetricsServer } = await import('../daemon/metrics-server.js');
  return new MetricsServer({ address, etcd: new EtcdClient(etcdAccess(flags)), etcdQuotaBytes });
}
