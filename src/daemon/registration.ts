import { MOUNT } from '../nfs/mount-program.js';
import { NSM, type Statd } from '../nlm/nsm-program.js';
import { CallFailed } from '../rpc/client.js';
import { isSameService, type Mapping } from '../rpc/portmap.js';
import { Rpcbind } from '../rpc/rpcbind.js';
import { Queues } from '../runtime/queues.js';
import type { Runtime } from '../runtime/runtime.js';

/**
 * Keeps our entries in the host's rpcbind. The kernel replaces NLM's at its first mount with locks and deletes it after
 * the last, rpc.statd does the same to NSM's, and rpcbind itself may restart.
 */
export class Registration implements Statd {
  /** As rpcbind last gave them. */
  private seen: Mapping[] | undefined;
  private displaced: Mapping[] = [];
  private trouble: string | undefined;
  private hasClaimed = false;
  private readonly turns = new Queues<void>();

  constructor(
    private readonly runtime: Runtime,
    private readonly own: readonly Mapping[],
  ) {}

  get tcpPort(): number | undefined {
    return this.seen?.find((mapping) => isStatds(mapping) && mapping.netid === 'tcp' && !this.isOurs(mapping))?.port;
  }

  get isMissing(): boolean {
    return this.seen !== undefined && this.tcpPort === undefined;
  }

  /**
   * Resolves to what stands in the way, if anything. A program that is registering fails if we take a place that it has
   * just cleared, so `whenSettled` acts only if nothing has changed since the last look.
   */
  renew(whenSettled: boolean): Promise<string | undefined> {
    return this.turns.run(undefined, async () => {
      try {
        await Rpcbind.use(this.runtime, (rpcbind) => this.look(rpcbind, whenSettled));
      } catch (error) {
        if (!(error instanceof CallFailed)) throw error;
        // One that is only slow still has its entries.
        if (error.isSilence && this.seen) return this.trouble;
        this.seen = undefined;
        this.trouble = `rpcbind does not answer: ${error.message}`;
      }
      return this.trouble;
    });
  }

  /** Gives back the places that we took. */
  withdraw(): Promise<void> {
    const work = async (rpcbind: Rpcbind): Promise<void> => {
      for (const mapping of (await rpcbind.dump()).filter((one) => this.isOurs(one))) await rpcbind.unset(mapping);
      for (const mapping of this.displaced) await rpcbind.set(mapping);
    };
    return this.turns.run(undefined, async () => {
      if (this.hasClaimed) await Rpcbind.use(this.runtime, work);
    });
  }

  private async look(rpcbind: Rpcbind, whenSettled: boolean): Promise<void> {
    const [before, now] = [this.seen, await rpcbind.dump()];
    this.seen = now;
    if (whenSettled && JSON.stringify(before) !== JSON.stringify(now)) return;
    const mountd = now.find((mapping) => mapping.program === MOUNT.number && !this.isOurs(mapping));
    if (mountd && ![0, this.own[0]!.port].includes(await rpcbind.tcpPort(mountd))) {
      this.trouble = 'another NFS server is registered with rpcbind';
      return;
    }
    this.trouble = undefined;
    this.hasClaimed = true;
    for (const mapping of this.own) {
      const holder = now.find((other) => isSameService(other, mapping));
      if (holder && (holder.port === mapping.port || isStatds(holder))) continue;
      if (!(await this.claim(rpcbind, mapping, holder)))
        this.trouble = `rpcbind keeps program ${mapping.program} for another server; taking it over needs CAP_NET_BIND_SERVICE`;
    }
  }

  private async claim(rpcbind: Rpcbind, mapping: Mapping, holder: Mapping | undefined): Promise<boolean> {
    this.displaced = this.displaced.filter((other) => !isSameService(other, mapping));
    if (holder && ((await rpcbind.unset(holder)) || (await Rpcbind.unsetPrivileged(this.runtime, holder))))
      this.displaced.push(holder);
    return rpcbind.set(mapping);
  }

  private isOurs(mapping: Mapping): boolean {
    return this.own.some((own) => isSameService(own, mapping) && own.port === mapping.port);
  }
}

const isStatds = ({ program, netid }: Mapping): boolean => program === NSM.number && netid.startsWith('tcp');
