import {
  isFault,
  type Etcd,
  type EtcdError,
  type Operation,
  type Put,
  type Revision,
  type TxnResult,
} from '../etcd/etcd.js';
import { patiently } from '../etcd/patience.js';
import { get, getUnder, put, txn } from '../etcd/requests.js';
import type { Lifetime } from '../runtime/runtime.js';
import type { Writer } from '../storage/extent-map.js';
import * as keys from './keys.js';
import { EMPTY, encodeUint64 } from './records.js';

const VOID_SUFFIX = Buffer.from('x');

/** A batch that is in etcd. */
export interface Landing {
  readonly revision: Revision;
  readonly applied: (index: number) => boolean;
}

/** Markers rise: by generation, then by batch. */
function marker(generation: number, batch: number): Buffer {
  return Buffer.concat([encodeUint64(generation), encodeUint64(batch)]);
}

/** Sends batches one at a time, each exactly once however often it must be resent. */
export class Lane {
  private sent = 0;
  /** Under this prefix a refused plan leaves a key, from which a lost reply can be rebuilt. */
  readonly refusals: string;

  constructor(
    private readonly run: Lifetime,
    private readonly etcd: Etcd,
    private readonly writer: Writer,
    private readonly index: number,
  ) {
    this.refusals = keys.commitRefusals(writer.node, index);
  }

  /** A run writes this as it joins: etcd fails any comparison with the value of a missing key. */
  static opening({ node, generation }: Writer, index: number): Put {
    return put(keys.commitMarker(node, index), marker(generation, 0));
  }

  /** Resolves to etcd's objection if the batch did not land and now never can. */
  async send(operations: readonly Operation[]): Promise<Landing | EtcdError> {
    const id = marker(this.writer.generation, ++this.sent);
    try {
      const result = await this.guarded(id, id, operations);
      if (result.succeeded) return { revision: result.revision, applied: (index) => result.results[index]!.succeeded };
      return this.landedEarlier(result, id);
    } catch (error) {
      if (!isFault(error, 'no-lease') && !isFault(error, 'invalid')) throw error;
      // An earlier copy may still be on its way. Spending the number on an empty batch shuts it out.
      const voided = Buffer.concat([id, VOID_SUFFIX]);
      const result = await this.guarded(id, voided, []);
      return result.succeeded || result.results[0]!.found[0]?.value.equals(voided)
        ? error
        : this.landedEarlier(result, id);
    }
  }

  private guarded(id: Buffer, mark: Buffer, operations: readonly Operation[]): Promise<TxnResult> {
    const { node, generation } = this.writer;
    const markerKey = keys.commitMarker(node, this.index);
    const request = txn(
      [
        { key: keys.generation(node), is: 'equal', value: encodeUint64(generation) },
        { key: markerKey, is: 'below', value: id },
      ],
      [...operations, put(markerKey, mark), put(keys.HEAD, EMPTY)],
      [get(markerKey), getUnder(this.refusals)],
    );
    return patiently(this.run, () => this.etcd.txn(request));
  }

  private landedEarlier({ results: [markers, refusals] }: TxnResult, id: Buffer): Landing {
    const mark = markers!.found[0];
    if (!mark?.value.equals(id)) {
      this.run.end('its generation was raised');
      throw this.run.signal.reason;
    }
    const refused = new Set(refusals!.found.filter(({ revision }) => revision === mark.revision).map(({ key }) => key));
    return { revision: mark.revision, applied: (index) => !refused.has(this.refusals + index) };
  }
}
