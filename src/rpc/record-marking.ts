const MARK_BYTES = 4;
const LAST_FRAGMENT = 0x8000_0000;
/** Bounds the work that a record of tiny or empty fragments can cause. */
const MOST_FRAGMENTS = 4096;

/** The stream cannot be framed any further. */
export class FramingError extends Error {}

/** Fills in the mark, for which the first four bytes of a message's `parts` were left free. */
export function markRecord(parts: readonly Buffer[]): void {
  const length = parts.reduce((sum, part) => sum + part.length, -MARK_BYTES);
  parts[0]!.writeUInt32BE(LAST_FRAGMENT + length);
}

/** Cuts a TCP stream into RPC records (RFC 5531, section 11). It copies only a record that came in pieces. */
export class RecordReader {
  /** Received, and not yet looked at. */
  private readonly input: Buffer[] = [];
  private readonly mark = Buffer.alloc(MARK_BYTES);
  private markBytes = 0;
  private fragmentLeft = 0;
  private isLast = false;
  private fragments = 0;
  private record: Buffer | undefined;
  private recordBytes = 0;

  constructor(private readonly mostRecordBytes: number) {}

  push(chunk: Buffer): void {
    this.input.push(chunk);
  }

  /** The next whole record, if it has arrived. */
  next(): Buffer | undefined {
    for (;;) {
      if (this.markBytes < MARK_BYTES && !this.readMark()) return undefined;
      if (this.isLast && !this.record && (this.input[0]?.length ?? -1) >= this.fragmentLeft)
        return this.finish(this.take(this.fragmentLeft));
      while (this.fragmentLeft > 0) {
        if (this.input.length === 0) return undefined;
        this.append(this.take(this.fragmentLeft));
      }
      if (this.isLast) return this.finish(this.assembled());
      this.markBytes = 0;
    }
  }

  private readMark(): boolean {
    while (this.markBytes < MARK_BYTES) {
      if (this.input.length === 0) return false;
      this.markBytes += this.take(MARK_BYTES - this.markBytes).copy(this.mark, this.markBytes);
    }
    const mark = this.mark.readUInt32BE();
    this.isLast = mark >= LAST_FRAGMENT;
    this.fragmentLeft = mark % LAST_FRAGMENT;
    if (this.recordBytes + this.fragmentLeft > this.mostRecordBytes)
      throw new FramingError(`a record of more than ${this.mostRecordBytes} bytes`);
    if (++this.fragments > MOST_FRAGMENTS) throw new FramingError(`a record of more than ${MOST_FRAGMENTS} fragments`);
    return true;
  }

  private append(piece: Buffer): void {
    this.record ??= Buffer.allocUnsafe(this.isLast ? this.fragmentLeft : this.mostRecordBytes);
    this.recordBytes += piece.copy(this.record, this.recordBytes);
    this.fragmentLeft -= piece.length;
  }

  /** A short record must not keep the room that was made for the longest. */
  private assembled(): Buffer {
    const { record = Buffer.alloc(0), recordBytes } = this;
    return record.length === recordBytes ? record : Buffer.from(record.subarray(0, recordBytes));
  }

  private finish(record: Buffer): Buffer {
    this.record = undefined;
    this.markBytes = this.fragmentLeft = this.fragments = this.recordBytes = 0;
    return record;
  }

  private take(most: number): Buffer {
    const chunk = this.input[0]!;
    if (chunk.length <= most) return this.input.shift()!;
    this.input[0] = chunk.subarray(most);
    return chunk.subarray(0, most);
  }
}
