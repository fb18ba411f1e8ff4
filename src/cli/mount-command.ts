import { posix, resolve } from 'node:path';
import type { Command } from 'commander';
import { mountLoopback } from '../daemon/loopback-mount.js';
import type { Address } from '../runtime/network.js';
import { runtimeFor } from './process.js';
import { option } from './program.js';
import * as values from './values.js';

interface MountFlags {
  readonly listen: Address;
  readonly mountPath: string;
  readonly mountOptions?: string;
}

export function defineMount(command: Command): void {
  command
    .description('mount the filesystem through the node on this host')
    .argument('<dir>', 'where to mount it')
    .addOption(option('--listen <host:port>', 'where that node serves', values.address, '127.0.0.1:2049'))
    .addOption(option('--mount-path <path>', 'which exported directory to mount', undefined, '/'))
    .addOption(option('--mount-options <options>', 'more options of nfs(5), with commas between'))
    .action(async (dir: string, { listen, mountPath, mountOptions: moreOptions }: MountFlags) => {
      const [directory, path] = [resolve(dir), posix.resolve('/', mountPath)];
      const source = await mountLoopback(runtimeFor(), { directory, listen, path, moreOptions });
      console.log(`${source} is mounted on ${directory}.`);
    });
}
