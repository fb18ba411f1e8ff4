import { resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import { Option, type Command } from 'commander';
import { destination, pino } from 'pino';
import { FenceAgent } from '../cluster/fence-agent.js';
import { NO_FENCE, type Fencer } from '../cluster/fencing.js';
import { dev, type DevNode } from '../daemon/dev.js';
import { init } from '../daemon/init.js';
import { serve } from '../daemon/serve.js';
import { parseExports, pathText } from '../nfs/exports.js';
import type { Address } from '../rpc/server.js';
import { Refusal } from '../runtime/refusal.js';
import { systemRuntime, type Runtime } from '../runtime/runtime.js';
import { addEtcdOptions, etcdAccess, type EtcdOptions } from './etcd-options.js';
import { option, runProgram } from './program.js';
import * as values from './values.js';

const DEFAULT_EXPORT = '/ 127.0.0.1(rw,no_root_squash)';
const DEFAULT_DEV_EXPORT = '/ 127.0.0.1(rw,no_root_squash,insecure)';
const MOST_DEV_NODES = 16;

interface InitFlags extends EtcdOptions {
  readonly blockDevice: string;
  readonly size?: number;
  readonly arenaSize: number;
  readonly force?: true;
}

interface ServeFlags extends EtcdOptions {
  readonly blockDevice: string;
  readonly nodeId: string;
  readonly listen: Address;
  readonly export?: string[];
  readonly leaseTtl: number;
  readonly metadataFlushInterval: number;
  readonly etcdQuota: number;
  readonly fence: 'none' | 'agent';
  readonly fenceAgent?: string;
  readonly fenceOption?: string[];
}

interface DevFlags {
  readonly dir: string;
  readonly nodes: number;
  readonly listen: Address;
  readonly export?: string[];
  readonly size: number;
  readonly arenaSize: number;
}

const deviceOption = (): Option =>
  option('--block-device <path>', 'the shared block device, or a file').makeOptionMandatory();
const arenaOption = (): Option =>
  option('--arena-size <size>', 'how much of the device a node claims at a time', values.arenaSize, '1G');
const exportOption = (byDefault: string): Option =>
  option('--export <line>', `a directory and its clients; repeatable (default: "${byDefault}")`, values.repeated);

function runtimeFor(node?: string): Runtime {
  return systemRuntime(pino({ base: { node, pid: process.pid } }, destination({ fd: 2, sync: true })));
}

/** A second signal of the same kind kills the process. */
function stopSignal(): AbortSignal {
  const stop = new AbortController();
  for (const signal of ['SIGTERM', 'SIGINT']) process.once(signal, () => stop.abort());
  return stop.signal;
}

function defineInit(command: Command): void {
  addEtcdOptions(command.description('make a new filesystem in an empty etcd and on a blank device'))
    .addOption(deviceOption())
    .addOption(option('--size <size>', 'the size of a new sparse file, or how much of a device to use', values.size))
    .addOption(arenaOption())
    // No variable sets this: one left in the environment must not destroy a disk.
    .addOption(new Option('--force', 'overwrite a device that holds data'))
    .action(async (flags: InitFlags) => {
      const { uuid, deviceBytes } = await init(runtimeFor(), {
        access: etcdAccess(flags),
        devicePath: flags.blockDevice,
        sizeBytes: flags.size,
        arenaBytes: flags.arenaSize,
        force: flags.force ?? false,
      });
      console.log(`Made filesystem ${uuid}, of ${deviceBytes} bytes.`);
    });
}

function defineServe(command: Command): void {
  addEtcdOptions(command.description('run a node'))
    .addOption(deviceOption())
    .addOption(
      option('--node-id <id>', "this node's name, the same at every start", values.nodeId).makeOptionMandatory(),
    )
    .addOption(option('--listen <host:port>', 'where to serve NFS and MOUNT', values.address).makeOptionMandatory())
    .addOption(exportOption(DEFAULT_EXPORT))
    .addOption(option('--lease-ttl <duration>', 'how long a silent node stays a member', values.leaseTtlMs, '10s'))
    .addOption(
      option(
        '--metadata-flush-interval <duration>',
        'how long a change of times alone may wait; 0 for never',
        values.durationMs,
        '100ms',
      ),
    )
    .addOption(option('--etcd-quota <size>', "etcd's --quota-backend-bytes", values.size, '2G'))
    .addOption(
      option('--fence <kind>', 'how to keep a dead node from the device').choices(['none', 'agent']).default('none'),
    )
    .addOption(option('--fence-agent <program>', 'the ClusterLabs fence agent for --fence agent'))
    .addOption(option('--fence-option <[node:]name=value>', 'an argument for that agent; repeatable', values.repeated))
    .action(async (flags: ServeFlags) => {
      const stop = stopSignal();
      const options = {
        access: etcdAccess(flags),
        devicePath: flags.blockDevice,
        node: flags.nodeId,
        listen: flags.listen,
        exports: parseExports(flags.export ?? [DEFAULT_EXPORT]),
        fencer: await fencerOf(flags),
        leaseTtlMs: flags.leaseTtl,
        timeQueueMs: flags.metadataFlushInterval,
        etcdQuotaBytes: flags.etcdQuota,
      };
      await serve(runtimeFor(flags.nodeId), options, stop);
    });
}

async function fencerOf({ fence, fenceAgent, fenceOption }: ServeFlags): Promise<Fencer> {
  if (fence === 'none') {
    if (fenceAgent ?? fenceOption) throw new Refusal('--fence-agent and --fence-option need --fence agent');
    return NO_FENCE;
  }
  if (!fenceAgent) throw new Refusal('--fence agent needs --fence-agent PROGRAM');
  const agent = new FenceAgent(fenceAgent, fenceOption ?? []);
  await agent.check();
  return agent;
}

function defineDev(command: Command): void {
  command
    .description('try the filesystem, with its own etcd and sparse file')
    .addOption(option('--dir <path>', 'where it keeps its data', undefined, '.etcfs-dev'))
    .addOption(
      option('--nodes <count>', 'how many nodes to run, on consecutive ports', values.countUpTo(MOST_DEV_NODES), '1'),
    )
    .addOption(option('--listen <host:port>', 'where the first node serves', values.address, '127.0.0.1:12049'))
    .addOption(exportOption(DEFAULT_DEV_EXPORT))
    .addOption(option('--size <size>', 'the size of the sparse file, when it is first made', values.size, '16G'))
    .addOption(arenaOption())
    .action(async (flags: DevFlags) => {
      const { nodes, listen, size: sizeBytes, arenaSize: arenaBytes } = flags;
      const exports = flags.export ?? [DEFAULT_DEV_EXPORT.replace('127.0.0.1', listen.host === '::1' ? '::1' : '$&')];
      const directory = resolve(flags.dir);
      const path = Buffer.from(pathText(parseExports(exports)[0]!.path), 'latin1').toString();
      const program = fileURLToPath(new URL('../../bin/etcfs', import.meta.url));
      await dev(
        runtimeFor(),
        { directory, nodes, listen, exports, sizeBytes, arenaBytes, program },
        stopSignal(),
        (etcdUrl, started) => {
          const mounts = started.map((node) => mountAdvice(node, listen.host, path));
          console.log(
            [
              `EtcFS is serving. Its data is in ${directory}, and its etcd at ${etcdUrl}.`,
              ...mounts,
              'Ctrl-C stops it.',
            ].join('\n\n'),
          );
        },
      );
    });
}

function mountAdvice({ id, child, port }: DevNode, host: string, path: string): string {
  const server = host === '0.0.0.0' || host === '::' ? '127.0.0.1' : host.includes(':') ? `[${host}]` : host;
  const options = `vers=3,${server.startsWith('[') ? 'proto=tcp6' : 'tcp'},port=${port},mountport=${port},nolock`;
  return `Mount node ${id} (process ${child.pid}) with:\n  sudo mount -t nfs -o ${options} ${server}:${path} /mnt`;
}

await runProgram('etcfs', 'A cluster filesystem on etcd and one shared disk, served over NFSv3.', (program) => {
  defineDev(program.command('dev'));
  defineInit(program.command('init'));
  defineServe(program.command('serve'));
});
