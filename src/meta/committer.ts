import assert from 'node:assert';
import { EtcdError, type Etcd, type Put, type Revision } from '../etcd/etcd.js';
import type { Lifetime } from '../runtime/runtime.js';
import { deferred, type Deferred } from '../runtime/waiting.js';
import type { Writer } from '../storage/extent-map.js';
import { Batch, MAX_PLAN_CHECKS, MAX_PLAN_WRITES } from './batch.js';
import { FsError } from './fs-error.js';
import type { Ino } from './keys.js';
import { Lane } from './lane.js';
import type { Plan } from './plan.js';
import { encodeDirectoryTimes } from './records.js';
import type { Timestamps } from './timestamp.js';

/** Two in flight, so that the node builds one batch while etcd syncs the other. */
export const LANES = [0, 1];
/** A commit costs as much as a dozen plans, so one that can wait for the batch before it should have this many. */
const WORTHWHILE_PLANS = 24;
const LEAST_SHARE = 32;
/** Bounds the search for plans that fit a batch when many conflict. */
const MOST_PASSED_OVER = 128;

export interface Outcome {
  /** False if a check failed. */
  readonly applied: boolean;
  readonly revision: Revision;
  /** Directories that several plans touched at this revision. */
  readonly sharedDirectories: readonly Ino[];
}

interface Submission {
  readonly plan: Plan;
  readonly outcome: Deferred<Outcome>;
}

/** The only way into etcd for a run's changes. It sends at once when idle, and gathers what arrives meanwhile. */
export class Committer {
  private readonly queue: Submission[] = [];
  private readonly idle: Lane[];
  private scheduled = false;
  /** Plans that are queued or sent. */
  private underWay = 0;

  constructor(
    private readonly run: Lifetime,
    etcd: Etcd,
    writer: Writer,
    private readonly timestamps: Timestamps,
  ) {
    this.idle = LANES.map((index) => new Lane(run, etcd, writer, index));
  }

  /** What a run must write, with its generation, before it can commit. */
  static opening(writer: Writer): Put[] {
    return LANES.map((index) => Lane.opening(writer, index));
  }

  /** Waits out any outage. Fails with `EtcdError` if etcd will never take the plan, which then was not applied. */
  submit(plan: Plan): Promise<Outcome> {
    if (plan.writes.length > MAX_PLAN_WRITES)
      return Promise.reject(new FsError('EIO', 'too many keys for one transaction'));
    assert(plan.checks.length <= MAX_PLAN_CHECKS);
    const outcome = deferred<Outcome>();
    this.queue.push({ plan, outcome });
    this.underWay++;
    this.schedule();
    return outcome.promise;
  }

  private schedule(): void {
    if (this.scheduled || this.idle.length === 0 || this.queue.length === 0) return;
    if (this.queue.length < Math.min(WORTHWHILE_PLANS, this.underWay - this.queue.length)) return;
    this.scheduled = true;
    this.run.clock.soon(() => {
      this.scheduled = false;
      void this.dispatch(this.idle.pop()!);
      this.schedule();
    });
  }

  private async dispatch(lane: Lane): Promise<void> {
    const batch = new Batch();
    // With nearly all that is under way in one batch, the node and etcd would take turns instead of working together.
    const share = Math.max(LEAST_SHARE, Math.ceil(this.underWay / LANES.length));
    const taken: Submission[] = [];
    const passedOver: Submission[] = [];
    for (const submission of this.queue) {
      if (batch.isFull || taken.length === share || passedOver.length === MOST_PASSED_OVER) break;
      (batch.admit(submission.plan) ? taken : passedOver).push(submission);
    }
    this.queue.splice(0, taken.length + passedOver.length, ...passedOver);
    try {
      await this.send(lane, batch, taken);
    } catch (error) {
      for (const { outcome } of taken) outcome.reject(error);
    }
    this.underWay -= taken.length;
    this.idle.push(lane);
    this.schedule();
  }

  private async send(lane: Lane, batch: Batch, submissions: readonly Submission[]): Promise<void> {
    const now = this.timestamps.next();
    const { clock, meter } = this.run;
    const sentMs = clock.monotonicMs();
    const landing = await lane.send(batch.operations(lane.refusals, encodeDirectoryTimes({ mtime: now, ctime: now })));
    if (landing instanceof EtcdError) return this.isolate(lane, submissions, landing);
    meter.committed(submissions.length, clock.monotonicMs() - sentMs);
    const sharedDirectories = batch.sharedDirectories();
    submissions.forEach(({ outcome }, index) => {
      outcome.resolve({ applied: landing.applied(index), revision: landing.revision, sharedDirectories });
    });
  }

  /** One bad plan has etcd refuse its whole batch, so each half is tried alone. */
  private async isolate(lane: Lane, submissions: readonly Submission[], objection: EtcdError): Promise<void> {
    if (submissions.length === 1) return submissions[0]!.outcome.reject(objection);
    const middle = submissions.length >> 1;
    for (const half of [submissions.slice(0, middle), submissions.slice(middle)]) {
      const batch = new Batch();
      for (const { plan } of half) assert(batch.admit(plan));
      await this.send(lane, batch, half);
    }
  }
}
