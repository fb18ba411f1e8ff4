import { put, unchanged } from '../etcd/requests.js';
import { FsError } from './fs-error.js';
import { INODE_COUNTER, ROOT_INO, type Ino } from './keys.js';
import { encodeUint64 } from './records.js';
import type { Store } from './store.js';

export const FIRST_FREE_INO = ROOT_INO + 1;
const NUMBERS_PER_RESERVATION = 1024;

export const counterTooLow = (ino: Ino): FsError =>
  new FsError('EIO', `inode ${ino} exists: the inode counter is too low`);

/** Hands out inode numbers from blocks reserved in etcd. What a run leaves unused is never used. */
export class InodeNumbers {
  private next = 0;
  private end = 0;
  /** The first number of the block after this one. It is reserved ahead, so that creates do not wait for it. */
  private following: Promise<number> | undefined;

  constructor(private readonly store: Store) {}

  async take(): Promise<Ino> {
    while (this.next === this.end) {
      const following = (this.following ??= this.reserve());
      const first = await following;
      if (this.following !== following) continue;
      [this.next, this.end, this.following] = [first, first + NUMBERS_PER_RESERVATION, undefined];
    }
    if (this.end - this.next <= NUMBERS_PER_RESERVATION / 2) this.following ??= this.reserve();
    return this.next++ as Ino;
  }

  private reserve(): Promise<number> {
    const first = this.commit();
    first.catch(() => (this.following = undefined));
    return first;
  }

  private async commit(): Promise<number> {
    const { plan } = await this.store.commit((view) => {
      const counter = view.counter(INODE_COUNTER);
      const first = Math.max(counter.value, FIRST_FREE_INO);
      return {
        first,
        checks: [unchanged(INODE_COUNTER, counter.revision)],
        writes: [put(INODE_COUNTER, encodeUint64(first + NUMBERS_PER_RESERVATION))],
      };
    });
    return plan.first;
  }
}
