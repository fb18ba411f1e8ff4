import type { Key, KeyValue } from '../etcd/etcd.js';
import * as keys from './keys.js';

// What a node must not act on, among the keys by which the nodes share out space and work.

/** Spelled as a writer would, so that no two keys have one number. */
const NUMBER = '(?:0|[1-9]\\d{0,14})';
const NODE = '[^/]+';

const shapeOf = (family: Key, rest: string): [Key, RegExp] => [family, new RegExp(`^${family}${rest}$`)];

const SHAPES: ReadonlyMap<Key, RegExp> = new Map([
  shapeOf(keys.ARENAS, `${NODE}/${NUMBER}`),
  shapeOf(keys.FREE_ARENAS, NUMBER),
  shapeOf(keys.ARENA_WANTS, NODE),
  shapeOf(keys.MEMBERS, NODE),
  shapeOf(keys.RUNS, `${NODE}/${NUMBER}`),
  shapeOf(keys.FENCE_CLAIMS, NODE),
  shapeOf(keys.SCANS, NODE),
]);

/** Others wait for these to go, and without a lease they never would. */
const LEASED: ReadonlySet<Key> = new Set([keys.ARENA_WANTS, keys.FENCE_CLAIMS, keys.SCANS]);

export const MALFORMED_KEY = 'the key is malformed';
const NO_LEASE = 'it has no lease';

/** Why a key is to be ignored, if it is. */
export function flawOf({ key, lease }: Pick<KeyValue, 'key' | 'lease'>): string | undefined {
  const family = keys.familyOf(key);
  if (SHAPES.get(family)?.test(key) === false) return MALFORMED_KEY;
  return !lease && LEASED.has(family) ? NO_LEASE : undefined;
}
