import type { Command } from 'commander';
import { MetricsServer } from '../daemon/metrics-server.js';
import { BARE_MONITOR, type Monitor } from '../daemon/monitoring.js';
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

export function monitorFor(flags: MonitoringFlags & EtcdOptions & { readonly etcdQuota: number }): Monitor {
  const { metricsAddr: address, etcdQuota: etcdQuotaBytes } = flags;
  return address
    ? new MetricsServer({ address, etcd: new EtcdClient(etcdAccess(flags)), etcdQuotaBytes })
    : BARE_MONITOR;
}
