import { SortedList } from '../runtime/sorted-list.js';

/** Bytes of a file, and where they lie on the device. All three are in bytes. */
export interface Span {
  readonly offset: number;
  readonly diskOffset: number;
  readonly length: number;
}

/** A span whose `stamp` or `chunk` changes whenever its blocks may have been freed. */
export interface StampedSpan extends Span {
  readonly stamp: number;
  /** The extents of one commit share a stamp. */
  readonly chunk?: number;
}

export const endOf = (span: Span): number => span.offset + span.length;

/** The part of `span` inside [start, end), which it must overlap. */
export function slice<T extends Span>(span: T, start: number, end: number): T {
  if (start <= span.offset && endOf(span) <= end) return span;
  const offset = Math.max(start, span.offset);
  const length = Math.min(end, endOf(span)) - offset;
  return { ...span, offset, length, diskOffset: span.diskOffset + offset - span.offset };
}

/** The parts of `span` outside [start, end). */
export function without<T extends Span>(span: T, start: number, end: number): T[] {
  if (end <= span.offset || endOf(span) <= start) return [span];
  const parts = span.offset < start ? [slice(span, 0, start)] : [];
  if (end < endOf(span)) parts.push(slice(span, end, Infinity));
  return parts;
}

/** Where one layer of a file has bytes: the spans in [start, end), cut to fit, in order and without overlap. */
export interface Layer {
  within(start: number, end: number): StampedSpan[];
}

/** What shows of [start, end) when each layer hides those after it. Gaps are holes. */
export function visible(layers: readonly Layer[], start: number, end: number): StampedSpan[] {
  const [top, ...below] = layers;
  if (!top || start >= end) return [];
  const spans: StampedSpan[] = [];
  let at = start;
  for (const span of top.within(start, end)) {
    spans.push(...visible(below, at, span.offset), span);
    at = endOf(span);
  }
  spans.push(...visible(below, at, end));
  return spans;
}

/** Spans that do not overlap, in file order. */
export class SpanList<T extends StampedSpan> extends SortedList<T> implements Layer {
  constructor() {
    super((a, b) => a.offset < b.offset);
  }

  /** The offset just past the last span. */
  get end(): number {
    const last = this.fromEnd(0);
    return last ? endOf(last) : 0;
  }

  /** The first `limit` spans that have a byte in [start, end), whole. */
  touching(start: number, end: number, limit = Infinity): T[] {
    const spans: T[] = [];
    for (const span of this.from((other) => endOf(other) > start)) {
      if (span.offset >= end || spans.length >= limit) break;
      spans.push(span);
    }
    return spans;
  }

  within(start: number, end: number): T[] {
    return this.touching(start, end).map((span) => slice(span, start, end));
  }

  /** Removes [start, end) and returns what lay there. */
  cut(start: number, end: number): T[] {
    return this.touching(start, end).map((span) => {
      this.delete(span);
      for (const part of without(span, start, end)) this.add(part);
      return slice(span, start, end);
    });
  }
}
