import { Option, type Command } from 'commander';
import { init } from '../daemon/init.js';
import { addDeviceOptions, arenaOption, deviceAccess, type DeviceFlags } from './device-options.js';
import { addEtcdOptions, etcdAccess, type EtcdOptions } from './etcd-options.js';
import { runtimeFor } from './process.js';
import { option } from './program.js';
import * as values from './values.js';

interface InitFlags extends EtcdOptions, DeviceFlags {
  readonly size?: number;
  readonly arenaSize: number;
  readonly force?: true;
}

export function defineInit(command: Command): void {
  addEtcdOptions(command.description('make a new filesystem in an empty etcd and on a blank device'));
  addDeviceOptions(command);
  command
    .addOption(option('--size <size>', 'the size of a new sparse file, or how much of a device to use', values.size))
    .addOption(arenaOption())
    // No variable sets this: one left in the environment must not destroy a disk.
    .addOption(new Option('--force', 'overwrite a device that holds data'))
    .action(async (flags: InitFlags) => {
      const { uuid, deviceBytes } = await init(runtimeFor(), {
        access: etcdAccess(flags),
        ...deviceAccess(flags),
        sizeBytes: flags.size,
        arenaBytes: flags.arenaSize,
        force: flags.force ?? false,
      });
      console.log(`Made filesystem ${uuid}, of ${deviceBytes} bytes.`);
    });
}
