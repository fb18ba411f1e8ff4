import { isPrivileged, type Peer } from '../rpc/program.js';
import { Memo } from '../runtime/memo.js';
import type { Runtime } from '../runtime/runtime.js';
import { andThen, type Soon } from '../runtime/waiting.js';
import type { Export, Rule } from './exports.js';
import { handlePrefix, hasPrefix } from './handles.js';
import { HostNames } from './host-names.js';

/** An export that is in force. */
export interface Served extends Export {
  /** What all its handles begin with. */
  readonly prefix: Buffer;
  readonly names: (address: string) => Promise<boolean>;
  /** The rule that lets a client use it, if any does. */
  readonly ruleFor: (peer: Pick<Peer, 'address' | 'port'>) => Soon<Rule | undefined>;
}

const wordOf = (handle: Buffer): number => handle.readInt32BE(4);

/** The exports in force. A call keeps the rule that admitted it, and the next call sees a replacement. */
export class ExportTable {
  private served: readonly Served[] = [];
  /** By the second word of the prefix, which two exports seldom share. */
  private byWord = new Map<number, Served[]>();
  private readonly hosts: HostNames;

  constructor(private readonly runtime: Runtime) {
    this.hosts = new HostNames(runtime.clock);
  }

  get all(): readonly Served[] {
    return this.served;
  }

  /** The export that a handle is of. */
  find(handle: Buffer): Served | undefined {
    return this.byWord.get(wordOf(handle))?.find(({ prefix }) => hasPrefix(handle, prefix));
  }

  /** Whether any export has a rule for the address. */
  async names(address: string): Promise<boolean> {
    for (const served of this.all) if (await served.names(address)) return true;
    return false;
  }

  /** Takes effect at once, and resolves when the host names have been looked up. */
  async replace(exports: readonly Export[]): Promise<void> {
    const { hosts } = this;
    hosts.expire();
    this.served = exports.map((entry) => this.serve(entry));
    this.byWord = new Map();
    for (const served of this.served) {
      const word = wordOf(served.prefix);
      this.byWord.set(word, [served, ...(this.byWord.get(word) ?? [])]);
    }
    const names = new Set(exports.flatMap(({ rules }) => rules.flatMap(({ clients }) => clients.hostName ?? [])));
    const lookUp = async (host: string): Promise<void> => {
      if ((await hosts.addressesOf(host)).length === 0)
        this.runtime.log.warn({ host }, 'an export names an unknown host');
    };
    await Promise.all([...names].map(lookUp));
  }

  private serve({ path, rules }: Export): Served {
    const matching = new Memo<string, Rule | undefined>(this.runtime.clock, async (address) => {
      for (const rule of rules) if (await rule.clients.matches(address, this.hosts)) return rule;
      return undefined;
    });
    const ruleFor: Served['ruleFor'] = (peer) =>
      andThen(matching.get(peer.address), (rule) => (rule?.secure && !isPrivileged(peer) ? undefined : rule));
    return {
      path,
      rules,
      prefix: handlePrefix(path),
      names: async (address) => (await matching.get(address)) !== undefined,
      ruleFor,
    };
  }
}
