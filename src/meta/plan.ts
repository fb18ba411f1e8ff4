import type { Check, Write } from '../etcd/etcd.js';
import type { Ino } from './keys.js';

/** One atomic change: the writes happen only if every check holds. A range must lie within one `family:x/` group. */
export interface Plan {
  readonly checks: readonly Check[];
  readonly writes: readonly Write[];
  /** Directories whose entries change. The committer sets their times. */
  readonly touches?: readonly Ino[];
}

export const NO_CHANGE: Plan = { checks: [], writes: [] };

export function combine(...plans: readonly Plan[]): Plan {
  const checks: Check[] = [];
  const writes: Write[] = [];
  const touches: Ino[] = [];
  for (const plan of plans) {
    checks.push(...plan.checks);
    writes.push(...plan.writes);
    for (const directory of plan.touches ?? []) if (!touches.includes(directory)) touches.push(directory);
  }
  return { checks, writes, touches };
}
