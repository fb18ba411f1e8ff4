import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import type { Credentials } from '../fs/caller.js';
import { Memo } from '../runtime/memo.js';
import { Queues } from '../runtime/queues.js';
import { messageOf } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';

const LOOKUP_MS = 10_000;
const LOOKUPS_AT_ONCE = 4;
const NO_SUCH_USER = 1;

/** A credential holds only 16 groups, so this takes a user's from the server's name service in their place. */
export class ServerGroups {
  private readonly groups: Memo<number, readonly number[] | undefined>;
  private readonly lookups = new Queues<number>();

  constructor(private readonly runtime: Runtime) {
    this.groups = new Memo(runtime.clock, (uid, last) =>
      this.lookups.run(uid % LOOKUPS_AT_ONCE, () => this.lookUp(uid, last)),
    );
  }

  /** A user whom the server does not know keeps the groups that were sent. */
  async complete(sent: Credentials): Promise<Credentials> {
    return { ...sent, groups: (await this.groups.get(sent.uid)) ?? sent.groups };
  }

  /** Node cannot call getgrouplist. The plus has `id` take the number for an ID, even if it is also a name. */
  private async lookUp(uid: number, last: readonly number[] | undefined): Promise<readonly number[] | undefined> {
    try {
      const { stdout } = await promisify(execFile)('id', ['-G', `+${uid}`], { timeout: LOOKUP_MS });
      return stdout.trim().split(' ').map(Number);
    } catch (error) {
      if ((error as { code: unknown }).code === NO_SUCH_USER) return undefined;
      this.runtime.log.warn({ uid, cause: messageOf(error) }, "could not look up a user's groups");
      return last;
    }
  }
}
