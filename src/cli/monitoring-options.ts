import type { Command } from 'commander';
import { NO_MONITOR, type Monitor } from '../daemon/monitoring.js';

export type MonitoringFlags = object;

export function addMonitoringOptions(command: Command): void {
  void command;
}

export function monitorFor(flags: MonitoringFlags): Monitor {
  void flags;
  return NO_MONITOR;
}
