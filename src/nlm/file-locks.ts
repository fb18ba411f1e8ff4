import type { Write } from '../etcd/etcd.js';
import { put, remove, removeUnder, unchanged } from '../etcd/requests.js';
import type { Caller } from '../fs/caller.js';
import { FsError, isErrno } from '../meta/fs-error.js';
import { FILE_LOCKS, type Ino } from '../meta/keys.js';
import { NO_CHANGE, type Plan } from '../meta/plan.js';
import { EMPTY } from '../meta/records.js';
import type { Answerable, Store } from '../meta/store.js';
import { eachAtOnce } from '../runtime/at-once.js';
import { Queues } from '../runtime/queues.js';
import * as holdings from './holding.js';
import { idOf, nothingFor, sizeOf, type Holding, type Owner, type Share, type Wait } from './holding.js';
import { LockIndex, type FileHoldings } from './lock-index.js';
import * as rules from './lock-rules.js';
import { covers, isSameRange, type Range, type Span } from './ranges.js';

/** Of ranges, waits and shares together. Requests that are under way at once may pass the last two by a little. */
const LOCK_LIMITS = { file: 2048, client: 16_384, all: 65_536 };
const MOST_HOLDINGS_AT_ONCE = 256;
const FILES_AT_ONCE = 64;

export type Verdict = 'granted' | 'denied' | 'blocked' | 'deadlock';

/** How the record of a request keeps a refusal. */
const ERRNO_OF = { denied: 'EAGAIN', deadlock: 'EDEADLK' } as const;

/** Who asks, and about which file. */
export interface Asker {
  readonly caller: Pick<Caller, 'id' | 'assertCurrent'>;
  readonly ino: Ino;
  readonly owner: Owner;
}

interface Decision {
  readonly verdict: Verdict;
  /** What the owner has afterwards, if that may differ. */
  readonly next?: Holding;
}

/**
 * The locks that clients hold on files. They are advisory, and no node's: nothing about them ends with a run. A request
 * past a limit fails with ENOSPC.
 */
export class FileLocks {
  readonly index = new LockIndex();
  /** Two changes to one file would only make each other fail. */
  private readonly turns = new Queues<Ino>();

  constructor(
    private readonly store: Store,
    private readonly limits = LOCK_LIMITS,
  ) {
    store.cache.table(FILE_LOCKS).follow((key, current) => this.index.apply(key, current));
  }

  test({ ino, owner }: Asker, range: Range): rules.Blocker | undefined {
    return rules.firstBlocker(this.index.soundFile(ino), idOf(owner), range);
  }

  /** With a `wait`, the request blocks. */
  async lock(asker: Asker, range: Range, state: number | undefined, wait?: Wait): Promise<Verdict> {
    const { ino, owner } = asker;
    const ownerId = idOf(owner);
    const verdict = await this.decide(asker, (holding) => {
      const own = { ...holding, state };
      if (!this.test(asker, range)) return { verdict: 'granted', next: rules.withLock(own, range) };
      if (!wait) return { verdict: 'denied' };
      if (!rules.wouldDeadlock(this.index, ino, ownerId, range))
        return { verdict: 'blocked', next: rules.withWait(own, wait) };
      return { verdict: 'deadlock', next: rules.withoutWaits(own, (other) => isSameRange(other, range)) };
    });
    if (verdict) return verdict;
    return !wait || covers(this.index.file(ino).holdings.get(ownerId)?.held ?? [], range) ? 'granted' : 'blocked';
  }

  unlock(asker: Asker, span: Span): Promise<Verdict> {
    return this.decideOnce(asker, (own) => ({ verdict: 'granted', next: rules.withoutLock(own, span) }));
  }

  /** Denied if nothing waits. The lock may then have been granted, and it is for the client to unlock it. */
  cancel(asker: Asker, range: Range): Promise<Verdict> {
    return this.decideOnce(asker, (own) => {
      const next = rules.withoutWaits(own, (wait) => isSameRange(wait, range));
      return { verdict: next.waits.length < own.waits.length ? 'granted' : 'denied', next };
    });
  }

  /** An owner has one share of a file. Undefined gives it up. */
  share(asker: Asker, share: Share | undefined): Promise<Verdict> {
    return this.decideOnce(asker, (own) =>
      share && rules.deniesShare(this.index.soundFile(asker.ino), idOf(asker.owner), share)
        ? { verdict: 'denied' }
        : { verdict: 'granted', next: { ...own, share } },
    );
  }

  /** Throws `error` as the answer to every copy of a request, unless one has been granted. */
  refuse(caller: Asker['caller'], error: unknown): Promise<undefined> {
    return this.store.refuseOnce(caller.id, error);
  }

  /** Changes a file's holdings, on no client's request. Resolves to whether any changed. */
  edit(ino: Ino, change: (holding: Holding, ownerId: string, file: FileHoldings) => Holding): Promise<boolean> {
    const planStep = (): Plan & { more: boolean } => {
      const file = this.index.file(ino);
      const changed = [...file.holdings].flatMap(([id, old]) => {
        const next = change(old, id, file);
        return next === old ? [] : [[id, next] as const];
      });
      const step = changed.slice(0, MOST_HOLDINGS_AT_ONCE);
      return { ...planChange(ino, file, step), more: step.length < changed.length };
    };
    return this.turns.run(ino, async () => {
      let step = await this.store.commit(planStep);
      const changed = step.outcome !== undefined;
      while (step.plan.more && step.outcome) step = await this.store.commit(planStep);
      return changed;
    });
  }

  /** Frees all that some owners hold or wait for, and resolves to how many locks that was. */
  async free(isDue: (holding: Holding) => boolean): Promise<number> {
    await this.store.cache.barrier();
    const sizeDue = (ino: Ino): number =>
      [...this.index.file(ino).holdings.values()].filter(isDue).reduce((sum, holding) => sum + sizeOf(holding), 0);
    const inos = this.index.inos.filter((ino) => sizeDue(ino) > 0);
    const size = inos.reduce((sum, ino) => sum + sizeDue(ino), 0);
    const freeFile = (ino: Ino): Promise<boolean> =>
      this.edit(ino, (holding) => (isDue(holding) ? nothingFor(holding.owner) : holding));
    await eachAtOnce(inos, FILES_AT_ONCE, freeFile);
    return size;
  }

  /** Drops the locks of a file that is gone. Those who wait for it are left to be woken, and go the next time. */
  async forgetIfDeleted(ino: Ino): Promise<void> {
    const { store, index } = this;
    if (await store.cache.read((view) => view.record(ino))) return;
    const isWaiting = ({ grant }: Wait): boolean => grant !== 'repeated';
    await store.commit(() => {
      const { holdings: all, damaged, guard } = index.file(ino);
      if (damaged.size === 0 && [...all.values()].some(({ waits }) => waits.some(isWaiting))) return NO_CHANGE;
      return { checks: [unchanged(holdings.guardKey(ino), guard)], writes: [removeUnder(holdings.fileKeys(ino))] };
    });
    await this.edit(ino, (holding) => {
      const waits = holding.waits.filter(isWaiting);
      return waits.length === sizeOf(holding) ? holding : { ...holding, held: [], waits, share: undefined };
    });
  }

  /** For requests that change something only when they are granted. */
  private async decideOnce(asker: Asker, decide: (own: Holding) => Decision): Promise<Verdict> {
    return (await this.decide(asker, decide)) ?? 'granted';
  }

  /** Undefined if an earlier copy of the request was granted or queued, through whatever node. */
  private async decide(
    { caller, ino, owner }: Asker,
    decide: (own: Holding) => Decision,
  ): Promise<Verdict | undefined> {
    const ownerId = idOf(owner);
    const planner = (): Answerable & { verdict: Verdict } => {
      const file = this.index.file(ino);
      const own = file.holdings.get(ownerId) ?? nothingFor(owner);
      const { verdict, next = own } = decide(own);
      this.requireRoom(file, owner, sizeOf(next) - sizeOf(own));
      const plan = planChange(ino, file, [[ownerId, next]]);
      if (plan.writes.length > 0) caller.assertCurrent();
      const refusal = verdict === 'denied' || verdict === 'deadlock' ? new FsError(ERRNO_OF[verdict]) : undefined;
      return { ...plan, result: ino, verdict, refusal };
    };
    try {
      return (await this.turns.run(ino, () => this.store.commitOnce(caller.id, planner))).plan?.verdict;
    } catch (error) {
      if (isErrno(error, ERRNO_OF.denied)) return 'denied';
      if (isErrno(error, ERRNO_OF.deadlock)) return 'deadlock';
      throw error;
    }
  }

  private requireRoom(file: FileHoldings, { client }: Owner, growth: number): void {
    const sizes = { file: file.size, client: this.index.sizeOfClient(client), all: this.index.size };
    for (const limit of ['file', 'client', 'all'] as const) {
      if (growth > 0 && sizes[limit] + growth > this.limits[limit])
        throw new FsError('ENOSPC', `over the limit of ${this.limits[limit]} locks (${limit})`);
    }
  }
}

function planChange(ino: Ino, file: FileHoldings, changes: readonly (readonly [string, Holding])[]): Plan {
  const writes: Write[] = [];
  let left = file.holdings.size;
  for (const [ownerId, next] of changes) {
    const [key, old] = [holdings.holdingKey(ino, ownerId), file.holdings.get(ownerId)];
    const value = sizeOf(next) > 0 ? holdings.encodeHolding(next) : undefined;
    if (old ? value?.equals(holdings.encodeHolding(old)) : !value) continue;
    writes.push(value ? put(key, value) : remove(key));
    left += Number(value !== undefined) - Number(old !== undefined);
  }
  if (writes.length === 0) return NO_CHANGE;
  const guard = holdings.guardKey(ino);
  return { checks: [unchanged(guard, file.guard)], writes: [...writes, left > 0 ? put(guard, EMPTY) : remove(guard)] };
}
