import type { Session } from '../cluster/join.js';
import { put, remove } from '../etcd/requests.js';
import { FsError } from '../meta/fs-error.js';
import { isDirectory, isRegular } from '../meta/inode.js';
import * as keys from '../meta/keys.js';
import type { Ino, Name } from '../meta/keys.js';
import { combine } from '../meta/plan.js';
import { planInode } from '../meta/plans/inode-change.js';
import { entryAt } from '../meta/plans/remove.js';
import { EMPTY } from '../meta/records.js';
import type { Store } from '../meta/store.js';
import { resolveDirectory } from './paths.js';

/** Keeps a regular file from being deleted with its last name, until it is released or the run ends. */
export interface Hold {
  readonly ino: Ino;
  release(): Promise<void>;
}

/** NFSv3 has no open, but an NBD connection is one. */
export class OpenFiles {
  private lastHold = 0;

  constructor(
    private readonly store: Store,
    private readonly session: Session,
  ) {}

  /** Symlinks are not followed. */
  async hold(path: readonly Name[]): Promise<Hold> {
    const { store } = this;
    const { node, lease } = this.session;
    const holder = `${node}/${++this.lastHold}`;
    const { plan } = await store.commit((view) => {
      const inode = view.target(
        entryAt(view, { directory: resolveDirectory(view, path.slice(0, -1)), name: path.at(-1)! }),
      );
      if (!isRegular(inode.value)) throw new FsError(isDirectory(inode.value) ? 'EISDIR' : 'EINVAL');
      const { ino } = inode.value;
      // Rewriting the record makes an unlink that has not seen the hold start again.
      return {
        ...combine(planInode(inode, {}), { checks: [], writes: [put(keys.hold(ino, holder), EMPTY, lease)] }),
        ino,
      };
    });
    const key = keys.hold(plan.ino, holder);
    return {
      ino: plan.ino,
      release: async () => void (await store.attempt({ checks: [], writes: [remove(key)] })),
    };
  }
}
