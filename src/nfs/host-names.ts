import { lookup, lookupService } from 'node:dns/promises';
import { isIP } from 'node:net';
import { Memo } from '../runtime/memo.js';
import type { Clock } from '../runtime/runtime.js';

/** Any other failure means that the resolver could not be asked. */
const isUnknown = (error: unknown): boolean => (error as NodeJS.ErrnoException).code === 'ENOTFOUND';

/** The system's resolver, as the exports need it. */
export class HostNames {
  private readonly addresses: Memo<string, readonly string[]>;
  private readonly names: Memo<string, string | undefined>;

  constructor(clock: Clock) {
    this.addresses = new Memo(clock, (name, last = []) =>
      lookup(name, { all: true }).then(
        (found) => found.map(({ address }) => address),
        (error) => (isUnknown(error) ? [] : last),
      ),
    );
    this.names = new Memo(clock, (address, last) =>
      this.confirmedName(address).catch((error) => (isUnknown(error) ? undefined : last)),
    );
  }

  /** Has each name looked up again. A resolver that is away leaves the last answers in force. */
  expire(): void {
    this.addresses.expire();
    this.names.expire();
  }

  async addressesOf(name: string): Promise<readonly string[]> {
    return this.addresses.get(name);
  }

  async nameOf(address: string): Promise<string | undefined> {
    return this.names.get(address);
  }

  /** Whoever owns an address can give it any name, so the name must lead back to it. */
  private async confirmedName(address: string): Promise<string | undefined> {
    const { hostname } = await lookupService(address, 0);
    return !isIP(hostname) && (await this.addressesOf(hostname)).includes(address) ? hostname : undefined;
  }
}
