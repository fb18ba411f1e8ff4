import type { Key } from '../etcd/etcd.js';
import { remove, unchanged } from '../etcd/requests.js';
import { FsError } from '../meta/fs-error.js';
import * as keys from '../meta/keys.js';
import type { Ino } from '../meta/keys.js';
import { combine, NO_CHANGE } from '../meta/plan.js';
import { planContents } from '../meta/plans/inode-change.js';
import { deletions } from '../meta/plans/remove.js';
import type { Store } from '../meta/store.js';
import { Doorbell } from '../runtime/doorbell.js';
import { Rounds } from '../runtime/rounds.js';
import type { Runtime } from '../runtime/runtime.js';
import { truncate } from '../storage/extent-edit.js';

const LOOK_EVERY_MS = 60_000;

/** Deletes, a step at a time, the files that were open or had too many extents when they lost their last name. */
export class Orphans {
  private readonly everyones = new Rounds(() => this.delete(() => true));

  constructor(
    private readonly runtime: Runtime,
    private readonly store: Store,
  ) {}

  /** Sees to this node's orphans, and to those of nodes that are no longer members, until the run ends. */
  async tend(): Promise<never> {
    const { cache, writer } = this.store;
    const members = cache.table(keys.MEMBERS);
    const bell = new Doorbell(this.runtime);
    members.follow(bell.ring);
    cache.table(keys.ORPHANS).follow(bell.ring);
    cache.table(keys.HOLDS).follow(bell.ring);
    for (;;) {
      await bell.wait(LOOK_EVERY_MS);
      await this.delete((node) => node === writer.node || !members.get(keys.membership(node)));
    }
  }

  /** For when space is short. Two nodes may work on one orphan, since every step compares its record. */
  deleteAll(): Promise<void> {
    return this.everyones.join();
  }

  private async delete(isDue: (node: string) => boolean): Promise<void> {
    for (const { key } of this.store.cache.table(keys.ORPHANS).all()) {
      const [node, ino] = keys.partsOf(key);
      try {
        while (isDue(node!) && (await this.step(key, Number(ino) as Ino)));
      } catch (error) {
        if (!(error instanceof FsError)) throw error;
        this.runtime.log.error({ ino, cause: error.message }, 'could not delete an orphan');
      }
    }
  }

  /** False once there was nothing left to do. */
  private async step(key: Key, ino: Ino): Promise<boolean> {
    const { outcome } = await this.store.commit((view) => {
      if (!this.store.cache.table(keys.ORPHANS).get(key)) return NO_CHANGE;
      const unmark = { checks: [], writes: [remove(key)] };
      const inode = view.record(ino);
      if (!inode || inode.value.nlink > 0) return unmark;
      if (view.isHeld(ino)) return NO_CHANGE;
      const edit = truncate(view.extents(inode.value), 0);
      if (edit.reached > 0) return planContents(inode, edit, { size: edit.reached, ctime: inode.value.ctime });
      return combine(unmark, { checks: [unchanged(keys.inode(ino), inode.revision)], writes: deletions(inode.value) });
    });
    return outcome !== undefined;
  }
}
