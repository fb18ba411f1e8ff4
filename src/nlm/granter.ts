import type { Filesystem } from '../fs/filesystem.js';
import { FILE_LOCKS, partsOf, type Ino } from '../meta/keys.js';
import type { Store } from '../meta/store.js';
import { CallFailed, noneIfFailed, type Line } from '../rpc/client.js';
import { Doorbell } from '../runtime/doorbell.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { sleep } from '../runtime/waiting.js';
import type { Callbacks } from './callbacks.js';
import type { FileLocks } from './file-locks.js';
import type { Holding, LocalHost, Owner, Wait } from './holding.js';
import { firstBlocker, withAccepted, withoutWaits } from './lock-rules.js';
import { conflict } from './ranges.js';

const LOOK_EVERY_MS = 250;
const IDLE_MS = 60_000;
/** How long the node that took a wait goes before others with its address, and a silent client before later ones. */
const TURN_MS = 250;
/** Longer than a node waits for the answer to an offer. */
const OFFER_STANDS_MS = 5000;
/** After a client could not be reached. */
const REST_MS = 5000;
/** A wait that has been due for this long has no node that can reach its client. If that lives, it asks again. */
const ABANDONED_MS = 60_000;
const REPEATS = 3;
/** A barrier that took longer may have had its answer before the process was frozen. */
const FRESH_MS = 20;
/** A distant etcd is never that quick, and its clients must get their grants too. */
const MOST_BARRIERS = 3;

interface Waiter {
  readonly ino: Ino;
  readonly ownerId: string;
  readonly owner: Owner;
  readonly wait: Wait;
}

/**
 * Gives free ranges to the clients that wait for them. A client takes a grant only from the address that it called,
 * so that is the work of whichever node has the address now.
 */
export class Granter {
  private readonly changed = new Set<Ino>();
  /** By file, then by wait and grant: when each was first seen to need a node. */
  private readonly dueSinceMs = new Map<Ino, Map<string, number>>();
  /** By the wait's ID: since when it is being seen to. */
  private readonly busy = new Map<string, number>();
  private readonly resting = new Set<string>();
  private readonly bell: Doorbell;

  constructor(
    private readonly runtime: Runtime,
    private readonly store: Store,
    private readonly locks: FileLocks,
    private readonly callbacks: Callbacks,
    private readonly host: LocalHost,
    private readonly settled: Filesystem['settled'],
  ) {
    this.bell = new Doorbell(runtime);
    store.cache.table(FILE_LOCKS).follow((key) => this.wake(Number(partsOf(key)[0]) as Ino));
  }

  async tend(): Promise<never> {
    for (;;) {
      await this.bell.wait(this.dueSinceMs.size > 0 ? LOOK_EVERY_MS : IDLE_MS);
      const inos = new Set([...this.changed, ...this.dueSinceMs.keys()]);
      this.changed.clear();
      for (const ino of inos) this.examine(ino);
    }
  }

  private wake(ino: Ino): void {
    this.changed.add(ino);
    this.bell.ring();
  }

  private examine(ino: Ino): void {
    const nowMs = this.runtime.clock.monotonicMs();
    const due = this.dueOn(ino);
    const since = new Map(
      due.map(({ wait }) => [stageOf(wait), this.dueSinceMs.get(ino)?.get(stageOf(wait)) ?? nowMs]),
    );
    if (since.size > 0) this.dueSinceMs.set(ino, since);
    else this.dueSinceMs.delete(ino);
    const ahead = due.filter(({ wait }) => nowMs - (this.busy.get(wait.id) ?? -Infinity) < TURN_MS);
    for (const waiter of due) {
      const work = this.busy.has(waiter.wait.id)
        ? undefined
        : this.workFor(waiter, nowMs - since.get(stageOf(waiter.wait))!, ahead);
      if (!work) continue;
      ahead.push(waiter);
      inBackground(this.perform(waiter, work));
    }
  }

  /** The waits that nothing blocks, oldest first. */
  private dueOn(ino: Ino): Waiter[] {
    const file = this.locks.index.file(ino);
    if (file.damaged.size > 0) return [];
    return [...file.holdings]
      .flatMap(([ownerId, { owner, waits }]) => waits.map((wait) => ({ ino, ownerId, owner, wait })))
      .filter(({ ownerId, wait }) => (wait.grant ? wait.grant === 'offered' : !firstBlocker(file, ownerId, wait)))
      .sort((a, b) => a.wait.sinceMs - b.wait.sinceMs);
  }

  private workFor(waiter: Waiter, dueMs: number, ahead: readonly Waiter[]): (() => Promise<unknown>) | undefined {
    const { owner, wait } = waiter;
    if (!wait.grant && dueMs > ABANDONED_MS) return () => this.withdraw(waiter, undefined);
    const isOurs = wait.node === this.store.writer.node;
    const isSameKernel = !owner.host || owner.host.boot === this.host.boot;
    if (!isSameKernel || !this.callbacks.canCallFrom(wait.route.called) || this.resting.has(wait.id)) return undefined;
    if (!this.callbacks.hasRoom(owner.client)) return undefined;
    if (wait.grant) return isOurs || dueMs > OFFER_STANDS_MS ? () => this.repeat(waiter) : undefined;
    const isNext = (isOurs || dueMs > TURN_MS) && !ahead.some((other) => conflict(other.wait, wait));
    return isNext
      ? () => this.callbacks.reach(owner.client, wait.route, (line) => this.offer(waiter, line))
      : undefined;
  }

  private async perform({ ino, owner, wait }: Waiter, work: () => Promise<unknown>): Promise<void> {
    this.busy.set(wait.id, this.runtime.clock.monotonicMs());
    try {
      await work();
    } catch (error) {
      if (!(error instanceof CallFailed)) throw error;
      this.runtime.log.warn({ client: owner.client, ino, cause: error.message }, 'cannot call a waiting client back');
      this.resting.add(wait.id);
      inBackground(sleep(this.runtime, REST_MS).then(() => this.resting.delete(wait.id)));
    }
    this.busy.delete(wait.id);
    this.wake(ino);
  }

  /** Only with a line open, so that a client that has died gets nothing. Unanswered, the offer stands, to be repeated. */
  private async offer(waiter: Waiter, line: Line): Promise<void> {
    if (!(await this.advance(waiter, undefined, 'offered'))) return;
    const isTaken = await this.send(waiter, line).catch(noneIfFailed);
    if (isTaken !== undefined) await (isTaken ? this.confirm(waiter) : this.withdraw(waiter, 'offered'));
  }

  private async repeat(waiter: Waiter): Promise<void> {
    const { owner, wait } = waiter;
    if (!(await this.advance(waiter, 'offered', 'repeated'))) return;
    const send = async (line: Line): Promise<boolean> => {
      if (await this.send(waiter, line)) await this.confirm(waiter);
      return true;
    };
    for (let left = REPEATS; left > 0; left--) {
      if (await this.callbacks.reach(owner.client, wait.route, send).catch(noneIfFailed)) return;
      await sleep(this.runtime, REST_MS);
    }
  }

  /**
   * Whether the client took the grant. While this node was slow, the client may have asked again, got the range and
   * released it. It would take this grant for its next wait, so none is sent then.
   */
  private async send({ ino, ownerId, owner, wait }: Waiter, line: Line): Promise<boolean> {
    await this.settled();
    await this.catchUp();
    const waits = this.locks.index.file(ino).holdings.get(ownerId)?.waits ?? [];
    return waits.some(({ id }) => id === wait.id) && this.callbacks.grant(line, owner, wait);
  }

  /** By both clocks, since the monotonic one stands still while a machine is suspended. */
  private async catchUp(): Promise<void> {
    const { clock } = this.runtime;
    for (let left = MOST_BARRIERS; left > 0; left--) {
      const [sentMs, sentWallMs] = [clock.monotonicMs(), clock.wallMs()];
      await this.store.cache.barrier();
      if (Math.max(clock.monotonicMs() - sentMs, clock.wallMs() - sentWallMs) <= FRESH_MS) return;
    }
  }

  /** False if the wait is no longer at that stage, or is blocked again. */
  private advance({ ino, ownerId, wait: { id } }: Waiter, from: Wait['grant'], grant: Wait['grant']): Promise<boolean> {
    const { node } = this.store.writer;
    return this.locks.edit(ino, (holding, holderId, file) => {
      const wait = holderId === ownerId ? holding.waits.find((one) => one.id === id && one.grant === from) : undefined;
      if (!wait || firstBlocker(file, ownerId, wait)) return holding;
      return { ...holding, waits: holding.waits.map((one) => (one === wait ? { ...wait, node, grant } : one)) };
    });
  }

  private confirm(waiter: Waiter): Promise<boolean> {
    return this.editOwn(waiter, (holding) => withAccepted(holding, ({ id }) => id === waiter.wait.id));
  }

  private withdraw(waiter: Waiter, stage: Wait['grant']): Promise<boolean> {
    return this.editOwn(waiter, (holding) =>
      withoutWaits(holding, ({ id, grant }) => id === waiter.wait.id && grant === stage),
    );
  }

  private editOwn({ ino, ownerId }: Waiter, change: (holding: Holding) => Holding): Promise<boolean> {
    return this.locks.edit(ino, (holding, holderId) => (holderId === ownerId ? change(holding) : holding));
  }
}

const stageOf = ({ id, grant }: Wait): string => `${id} ${grant}`;
