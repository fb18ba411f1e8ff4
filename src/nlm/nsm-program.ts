import { isLoopback } from '../rpc/addresses.js';
import { noneIfFailed, openStream } from '../rpc/client.js';
import { Unavailable, type Call, type Program } from '../rpc/program.js';
import type { XdrWriter } from '../rpc/xdr.js';
import type { Runtime } from '../runtime/runtime.js';
import { MOST_OBJECT_BYTES } from './codec.js';
import type { Recovery } from './recovery.js';

export const NSM = { number: 100_024, version: 1 } as const;
const NOTIFY = 6;
/** Odd means up. It never changes, since no restart loses a lock. */
const STATE = 1;
const Outcome = { success: 0, failure: 1 } as const;

/** The rpc.statd of a host that has rpcbind. It keeps TCP, which is how the kernel calls it, and we take UDP. */
export interface Statd {
  /** The host could run one, and does not. */
  readonly isMissing: boolean;
  readonly tcpPort: number | undefined;
}

/** The Network Status Monitor. It hears of reboots from any client, so it keeps no list of whom to watch. */
export class NsmProgram implements Program {
  readonly name = 'nsm';
  readonly number = NSM.number;
  readonly version = NSM.version;
  readonly procedures: Program['procedures'] = {
    0: { name: 'null', handle: (call) => this.ping(call) },
    1: { name: 'stat', handle: (_, reply) => void reply.uint32(Outcome.success).uint32(STATE) },
    2: { name: 'mon', handle: monitor },
    3: { name: 'unmon', handle: (_, reply) => void reply.uint32(STATE) },
    4: { name: 'unmon_all', handle: (_, reply) => void reply.uint32(STATE) },
    [NOTIFY]: { name: 'notify', handle: (call) => this.notify(call) },
  };

  constructor(
    private readonly runtime: Runtime,
    private readonly recovery: Recovery,
    private readonly statd: Statd,
  ) {}

  /** This is how `mount` and rpc.statd itself see whether one runs, and we must not keep it from starting. */
  private ping({ exchange: { peer } }: Call): void {
    if (this.statd.isMissing && peer.transport === 'udp' && isLoopback(peer.address)) throw new Unavailable();
  }

  private async notify({ exchange: { peer }, args }: Call): Promise<void> {
    const [name, state] = [args.string(MOST_OBJECT_BYTES), args.uint32()];
    await Promise.all([this.recovery.rebooted(peer, name, state), this.passOn(name, state).catch(noneIfFailed)]);
  }

  /** The notice may be from a server that this host has mounted, whose locks the kernel must now reclaim. */
  private async passOn(name: string, state: number): Promise<void> {
    const { tcpPort: port } = this.statd;
    if (port === undefined) return;
    const notice = { program: NSM.number, version: NSM.version, procedure: NOTIFY, read: () => undefined };
    const line = await openStream(this.runtime, { host: '127.0.0.1', port });
    await line.during(() => line.call({ ...notice, write: (args) => args.string(name).uint32(state) }));
  }
}

/** With no rpc.statd, the kernel asks this before it locks. We can vouch only for a loopback mount of ourselves. */
function monitor({ exchange: { peer }, args }: Call, reply: XdrWriter): void {
  const isOurs = isLoopback(args.string(MOST_OBJECT_BYTES)) && isLoopback(peer.address);
  reply.uint32(isOurs ? Outcome.success : Outcome.failure).uint32(STATE);
}
