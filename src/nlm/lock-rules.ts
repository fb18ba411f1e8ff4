import type { Ino } from '../meta/keys.js';
import { rangesOf, type Holding, type Share, type Wait } from './holding.js';
import type { FileHoldings, LockIndex } from './lock-index.js';
import { conflict, including, isSameRange, isSameSpan, overlap, without, type Range, type Span } from './ranges.js';

export interface Blocker {
  readonly ownerId: string;
  readonly holding: Holding;
  readonly range: Range;
}

/** The other owners who keep `ownerId` from a range. One that only waits keeps nobody out. */
function* blockersOf({ holdings }: FileHoldings, ownerId: string, wanted: Range): Generator<Blocker, undefined> {
  for (const [otherId, holding] of holdings) {
    const range = otherId === ownerId ? undefined : rangesOf(holding).find((theirs) => conflict(theirs, wanted));
    if (range) yield { ownerId: otherId, holding, range };
  }
}

export const firstBlocker = (file: FileHoldings, ownerId: string, wanted: Range): Blocker | undefined =>
  blockersOf(file, ownerId, wanted).next().value;

/** Whether the owner would be waiting, through others, for itself. */
export function wouldDeadlock(index: LockIndex, ino: Ino, ownerId: string, wanted: Range): boolean {
  const awaited = new Set<string>();
  const follow = (file: FileHoldings, waiterId: string, range: Range): void => {
    for (const blocker of blockersOf(file, waiterId, range)) awaited.add(blocker.ownerId);
  };
  follow(index.file(ino), ownerId, wanted);
  for (const waiterId of awaited) {
    if (waiterId === ownerId) return true;
    for (const other of index.awaitedBy(waiterId)) {
      const file = index.file(other);
      for (const wait of file.holdings.get(waiterId)!.waits) if (!wait.grant) follow(file, waiterId, wait);
    }
  }
  return false;
}

export function deniesShare({ holdings }: FileHoldings, ownerId: string, { access, deny }: Share): boolean {
  return [...holdings].some(
    ([otherId, { share }]) => otherId !== ownerId && share && (share.deny & access || share.access & deny),
  );
}

export function withoutWaits(holding: Holding, isGone: (wait: Wait) => boolean): Holding {
  return { ...holding, waits: holding.waits.filter((wait) => !isGone(wait)) };
}

/** Makes ordinary locks of the grants that the client is known to have. */
export function withAccepted(holding: Holding, isKnown: (wait: Wait) => boolean): Holding {
  const accepted = holding.waits.filter((wait) => wait.grant && isKnown(wait));
  return {
    ...withoutWaits(holding, (wait) => accepted.includes(wait)),
    held: accepted.reduce(including, holding.held),
  };
}

// A client's next request can overtake its answer to a grant, and then stands for that answer.

export function withLock(holding: Holding, range: Range): Holding {
  const known = withAccepted(holding, (wait) => overlap(wait, range));
  return { ...withoutWaits(known, (wait) => isSameRange(wait, range)), held: including(known.held, range) };
}

export function withoutLock(holding: Holding, span: Span): Holding {
  const known = withAccepted(holding, (wait) => overlap(wait, span));
  return { ...withoutWaits(known, (wait) => isSameSpan(wait, span)), held: without(known.held, span) };
}

/** A client repeats a blocked request now and then, perhaps to another node, and keeps its place in the queue. */
export function withWait(holding: Holding, wait: Wait): Holding {
  const old = holding.waits.find((other) => isSameRange(other, wait));
  if (!old) return { ...holding, waits: [...holding.waits, wait] };
  const renewed = { ...wait, id: old.id, sinceMs: old.sinceMs };
  return { ...holding, waits: holding.waits.map((other) => (other === old ? renewed : other)) };
}
