import type { Command, Option } from 'commander';
import type { NfsOptions } from '../daemon/nfs-service.js';
import { parseExports } from '../nfs/exports.js';
import type { Address } from '../runtime/network.js';
import { option } from './program.js';
import * as values from './values.js';

const DEFAULT_EXPORT = '/ 127.0.0.1(rw,no_root_squash)';

export interface NfsFlags {
  readonly listen: Address;
  readonly export?: string[];
}

export const exportOption = (byDefault: string): Option =>
  option('--export <line>', `a directory and its clients; repeatable (default: "${byDefault}")`, values.repeated);

export function addNfsOptions(command: Command): void {
  command
    .addOption(option('--listen <host:port>', 'where to serve NFS and MOUNT', values.address).makeOptionMandatory())
    .addOption(exportOption(DEFAULT_EXPORT));
}

export function nfsOptions(flags: NfsFlags): Promise<NfsOptions> {
  return Promise.resolve({ listen: flags.listen, exports: parseExports(flags.export ?? [DEFAULT_EXPORT]) });
}
