import { patiently } from '../etcd/patience.js';
import { getUnder, put, unchanged } from '../etcd/requests.js';
import { decodeFormat } from '../meta/format.js';
import * as keys from '../meta/keys.js';
import { NO_CHANGE } from '../meta/plan.js';
import { decoded, decodeUint64, EMPTY, encodeJson } from '../meta/records.js';
import type { Store } from '../meta/store.js';
import { printable } from '../runtime/printable.js';
import { Refusal } from '../runtime/refusal.js';
import { waitUntil, type Visit } from './visit.js';

// What `etcfsctl grow` does. `DeviceSize` is the nodes' part.

export interface Measurement {
  readonly node: string;
  readonly deviceBytes: number;
}

/** Has every running node measure the device afresh. */
export async function measureDevice(visit: Visit, timeoutMs: number): Promise<Measurement[]> {
  const { runtime, etcd, store, session } = visit;
  const answers = new Map<string, number>();
  const members = (): string[] =>
    store.cache
      .table(keys.MEMBERS)
      .all()
      .map(({ key }) => keys.partsOf(key)[0]!);
  const silent = (): string[] => members().filter((node) => !answers.has(node));
  await store.attempt({ checks: [], writes: [put(keys.measureRequest(session.node), EMPTY, session.lease)] });
  const haveAnswered = await waitUntil(visit, timeoutMs, async () => {
    const { found } = await patiently(runtime, () => etcd.get(getUnder(keys.measurements(session.node))));
    for (const { key, value } of found) answers.set(keys.partsOf(key)[1]!, decoded(key, value, decodeUint64));
    return silent().length === 0;
  });
  if (!haveAnswered) throw new Refusal(`no measurement of the device came from ${printable(silent().join(', '))}`);
  if (answers.size === 0) throw new Refusal('no node is running, and only a node can measure the device');
  return [...answers].map(([node, deviceBytes]) => ({ node, deviceBytes })).sort((a, b) => (a.node < b.node ? -1 : 1));
}

/** Raises the filesystem's size to `deviceBytes`, unless it is that large already. */
export async function growTo(store: Store, deviceBytes: number): Promise<void> {
  await store.commit((view) => {
    const stored = view.bytes(keys.FORMAT);
    if (!stored) throw new Refusal(`etcd's "${keys.FORMAT}" key is gone`);
    if (decodeFormat(stored.value).deviceBytes >= deviceBytes) return NO_CHANGE;
    // From the stored text, to keep any field that this release does not know.
    const format = { ...(JSON.parse(stored.value.toString()) as object), deviceBytes };
    return { checks: [unchanged(keys.FORMAT, stored.revision)], writes: [put(keys.FORMAT, encodeJson(format))] };
  });
}
