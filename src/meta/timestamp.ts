import type { Clock } from '../runtime/runtime.js';

export interface Timestamp {
  readonly seconds: number;
  readonly nanos: number;
}

/** The nanosecond digits of a generated time name the node that made it. */
export const TIME_SLOTS = 1000;
const MICROS_PER_SECOND = 1_000_000;

export const sameTime = (a: Timestamp, b: Timestamp): boolean => a.seconds === b.seconds && a.nanos === b.nanos;

export function later(a: Timestamp, b: Timestamp): Timestamp {
  return (a.seconds - b.seconds || a.nanos - b.nanos) >= 0 ? a : b;
}

/** Clients detect a change by its ctime, so no two changes in the cluster may share one. */
export class Timestamps {
  private lastMicros = 0;

  constructor(
    private readonly clock: Clock,
    private readonly slot: number,
  ) {}

  /** A time after the last, and after `previous`, which a peer with a faster clock may have made. */
  next(previous?: Timestamp): Timestamp {
    this.lastMicros = Math.max(this.lastMicros + 1, Math.floor(this.clock.wallMs() * 1000));
    const now = this.at(0, this.lastMicros);
    return previous ? later(now, this.at(previous.seconds, Math.floor(previous.nanos / TIME_SLOTS) + 1)) : now;
  }

  private at(seconds: number, micros: number): Timestamp {
    return {
      seconds: seconds + Math.floor(micros / MICROS_PER_SECOND),
      nanos: (micros % MICROS_PER_SECOND) * TIME_SLOTS + this.slot,
    };
  }
}
