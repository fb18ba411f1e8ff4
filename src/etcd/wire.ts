import type {
  ICompare,
  IEvent,
  IKeyValue,
  IRangeRequest,
  IRequestOp,
  IResponseOp,
  ITxnRequest,
  ITxnResponse,
} from 'etcd3';
import type { Check, Get, Key, KeyValue, LeaseId, Operation, Revision, Txn, TxnResult, WatchEvent } from './etcd.js';

// Between our requests and etcd3's messages, in which keys are buffers and 64-bit numbers are strings.

export function keyBytes(key: Key): Buffer;
export function keyBytes(key: Key | undefined): Buffer | undefined;
export function keyBytes(key: Key | undefined): Buffer | undefined {
  return key === undefined ? undefined : Buffer.from(key, 'latin1');
}

export const toRevision = (decimal: string): Revision => Number(decimal) as Revision;

export function rangeRequest({ key, end, limit, revision }: Get): IRangeRequest {
  return { key: keyBytes(key), range_end: keyBytes(end), limit, revision };
}

function compare(check: Check): ICompare {
  const key = keyBytes(check.key);
  const range_end = keyBytes(check.end);
  switch (check.is) {
    case 'absent':
      return { key, range_end, target: 'Create', result: 'Equal', create_revision: 0 };
    case 'present':
      return { key, range_end, target: 'Create', result: 'NotEqual', create_revision: 0 };
    case 'at':
      return { key, range_end, target: 'Mod', result: 'Equal', mod_revision: check.revision };
    case 'equal':
      return { key, range_end, target: 'Value', result: 'Equal', value: check.value };
    case 'below':
      return { key, range_end, target: 'Value', result: 'Less', value: check.value };
  }
}

function requestOp(operation: Operation): IRequestOp {
  switch (operation.op) {
    case 'get':
      return { request_range: rangeRequest(operation) };
    case 'put':
      return { request_put: { key: keyBytes(operation.key), value: operation.value, lease: operation.lease } };
    case 'delete':
      return { request_delete_range: { key: keyBytes(operation.key), range_end: keyBytes(operation.end) } };
    case 'txn':
      return { request_txn: txnRequest(operation) };
  }
}

export function txnRequest({ checks, success, failure }: Txn): ITxnRequest {
  return { compare: checks.map(compare), success: success.map(requestOp), failure: failure.map(requestOp) };
}

export function keyValue(kv: IKeyValue): KeyValue {
  return {
    key: kv.key.toString('latin1'),
    value: kv.value,
    revision: toRevision(kv.mod_revision),
    created: toRevision(kv.create_revision),
    version: Number(kv.version),
    lease: kv.lease === '0' ? undefined : (kv.lease as LeaseId),
  };
}

/** etcd3 types every member of a protobuf `oneof`, and every nested message, as present. */
type Sparse<T> = { [Field in keyof T]?: T[Field] | null };

export function txnResult({ header, succeeded, responses }: ITxnResponse): TxnResult {
  const results = responses.map((response: Sparse<IResponseOp>) => ({
    found: response.response_range?.kvs.map(keyValue) ?? [],
    succeeded: response.response_txn?.succeeded ?? true,
  }));
  return { revision: toRevision(header.revision), succeeded, results };
}

export function watchEvent(event: IEvent): WatchEvent {
  const kv = keyValue(event.kv);
  const { prev_kv: previous }: Sparse<IEvent> = event;
  return {
    key: kv.key,
    revision: kv.revision,
    current: event.type === 'Put' ? kv : undefined,
    previous: previous ? keyValue(previous) : undefined,
  };
}
