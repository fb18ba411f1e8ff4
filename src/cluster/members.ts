import type { Etcd } from '../etcd/etcd.js';
import { getUnder, txn } from '../etcd/requests.js';
import * as keys from '../meta/keys.js';
import { generationIn } from './runs.js';

/** The value of `membership:<node>`. */
export interface MembershipRecord {
  readonly NodeID: string;
  /** The filesystem's UUID. */
  readonly ClusterName: string;
  /** RFC 3339. */
  readonly JoinedAt: string;
  readonly Address: string;
}

export interface Member {
  readonly node: string;
  readonly generation: number;
  readonly address: string;
  readonly joinedAt: string;
}

export async function listMembers(etcd: Etcd): Promise<Member[]> {
  const [members, generations] = (await etcd.txn(txn([], [getUnder(keys.MEMBERS), getUnder(keys.GENERATIONS)])))
    .results;
  return members!.found.map(({ value }) => {
    const { NodeID: node, Address: address, JoinedAt: joinedAt } = JSON.parse(value.toString()) as MembershipRecord;
    return {
      node,
      generation: generationIn(generations!.found.find(({ key }) => key === keys.generation(node))),
      address,
      joinedAt,
    };
  });
}
