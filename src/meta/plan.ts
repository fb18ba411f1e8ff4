import type { Check, Write } from '../etcd/etcd.js';
import type { Ino } from './keys.js';

/** One atomic change: the writes happen only if every check holds. A range must lie within one `family:x/` group. */
export interface Plan {
  readonly checks: readonly Check[];
  readonly writes: readonly Write[];
  /** Directories whose entries change. The committer sets their times. */
  readonly touches?: readonly Ino[] | undefined;
}

export const NO_CHANGE: Plan = { checks: [], writes: [] };

/** A plan, with what its maker wants to know afterwards. */
export function withResult<T>({ checks, writes, touches }: Plan, result: T): Plan & { readonly result: T } {
  return { checks, writes, touches, result };
}

export function combine(...plans: readonly Plan[]): Plan {
  const checks: Check[] = [];
  const writes: Write[] = [];
  const touches: Ino[] = [];
  for (const plan of plans) {
    for (const check of plan.checks) checks.push(check);
    for (const write of plan.writes) writes.push(write);
    for (const directory of plan.touches ?? []) if (!touches.includes(directory)) touches.push(directory);
  }
  return { checks, writes, touches };
}
