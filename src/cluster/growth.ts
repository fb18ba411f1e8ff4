import type { KeyValue } from '../etcd/etcd.js';
import { patiently } from '../etcd/patience.js';
import { getUnder, put, unchanged } from '../etcd/requests.js';
import { decodeFormat } from '../meta/format.js';
import * as keys from '../meta/keys.js';
import { NO_CHANGE } from '../meta/plan.js';
import { decoded, decodeUint64, EMPTY, encodeJson, encodeUint64 } from '../meta/records.js';
import type { Store } from '../meta/store.js';
import { Doorbell } from '../runtime/doorbell.js';
import { messageOf, printable, Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Device } from '../storage/device.js';
import { waitUntil, type Visit } from './visit.js';

const LOOK_EVERY_MS = 60_000;

/** How large one run finds the device. Hosts learn of an enlarged disk one by one. */
export class DeviceSize {
  private warnedOfBytes = 0;

  constructor(
    private readonly runtime: Runtime,
    private readonly store: Store,
    private readonly device: Pick<Device, 'sizeBytes' | 'remeasure'>,
  ) {}

  /** How much of the filesystem this run may allocate from. */
  async reachableBytes(): Promise<number> {
    const { deviceBytes } = this.store.format;
    if (this.device.sizeBytes >= deviceBytes) return deviceBytes;
    const sizeBytes = await this.measure();
    if (sizeBytes < deviceBytes && this.warnedOfBytes < deviceBytes) {
      this.warnedOfBytes = deviceBytes;
      this.runtime.log.error({ sizeBytes, deviceBytes }, 'the filesystem has outgrown the device as this host sees it');
    }
    return Math.min(sizeBytes, deviceBytes);
  }

  /** Answers those who ask for the device's size, until the run ends. */
  async tend(): Promise<never> {
    const requests = this.store.cache.table(keys.REQUESTS);
    const bell = new Doorbell(this.runtime);
    requests.follow(bell.ring);
    for (let answered = 0; ;) {
      await bell.wait(LOOK_EVERY_MS);
      const fresh = requests
        .all()
        .filter(({ key, revision }) => key.startsWith(keys.MEASURE_REQUESTS) && revision > answered);
      for (const request of fresh) await this.answer(request);
      answered = Math.max(answered, ...fresh.map(({ revision }) => revision));
    }
  }

  /** On the asker's lease, so that the answer goes with the question. */
  private async answer({ key, revision, lease }: KeyValue): Promise<void> {
    const answerKey = keys.measurement(key.slice(keys.MEASURE_REQUESTS.length), this.store.writer.node);
    const writes = [put(answerKey, encodeUint64(await this.measure()), lease)];
    await this.store.attempt({ checks: [unchanged(key, revision)], writes });
  }

  private async measure(): Promise<number> {
    await this.device.remeasure().catch((error: unknown) => {
      this.runtime.log.warn({ cause: messageOf(error) }, 'cannot measure the device');
    });
    return this.device.sizeBytes;
  }
}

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
