const WORD = 2 ** 32;
const FIRST_CAPACITY_BYTES = 256;
/** Larger data is sent from where it lies. */
const MOST_COPIED_BYTES = 2048;
/** Up to this, a loop is quicker than a call into the runtime. */
const MOST_LOOPED_BYTES = 40;

const padding = (length: number): number => -length & 3;

/** The bytes are not what the protocol says comes next. */
export class XdrError extends Error {}

/** Reads RFC 4506 values. The buffers that it returns are views of its input. */
export class XdrReader {
  constructor(
    private readonly bytes: Buffer,
    private at = 0,
    private readonly end = bytes.length,
  ) {}

  uint32(): number {
    const { bytes } = this;
    const at = this.advance(4);
    return ((bytes[at]! << 24) | (bytes[at + 1]! << 16) | (bytes[at + 2]! << 8) | bytes[at + 3]!) >>> 0;
  }

  /** Exact up to 2^53, and at least that beyond. */
  uint64(): number {
    return this.uint32() * WORD + this.uint32();
  }

  bigUint64(): bigint {
    return this.bytes.readBigUInt64BE(this.advance(8));
  }

  /** An enum whose values are 0 up to `count`. */
  choice(count: number): number {
    const value = this.uint32();
    if (value >= count) throw new XdrError(`${value} is not below ${count}`);
    return value;
  }

  bool(): boolean {
    return this.choice(2) === 1;
  }

  optional<T>(read: (reader: this) => T): T | undefined {
    return this.bool() ? read(this) : undefined;
  }

  fixed(length: number): Buffer {
    const start = this.advance(length + padding(length));
    return this.bytes.subarray(start, start + length);
  }

  opaque(mostBytes = Infinity): Buffer {
    return this.fixed(this.choice(mostBytes + 1));
  }

  /** Returns where its bytes lie. */
  skipOpaque(mostBytes: number): [start: number, end: number] {
    const length = this.choice(mostBytes + 1);
    const start = this.advance(length + padding(length));
    return [start, start + length];
  }

  /** An opaque that holds XDR itself. */
  nested(mostBytes: number): XdrReader {
    const [start, end] = this.skipOpaque(mostBytes);
    return new XdrReader(this.bytes, start, end);
  }

  /** One character to a byte. */
  string(mostBytes = Infinity): string {
    const [start, end] = this.skipOpaque(mostBytes);
    return this.bytes.toString('latin1', start, end);
  }

  /** What has not been read. */
  rest(): Buffer {
    return this.bytes.subarray(this.at, this.end);
  }

  private advance(length: number): number {
    if (length > this.end - this.at) throw new XdrError('the message ends early');
    this.at += length;
    return this.at - length;
  }
}

/** Writes RFC 4506 values. Of a number that is too large for its field, it takes the low bits. */
export class XdrWriter {
  private finished: Buffer[] | undefined;
  private bytes = Buffer.allocUnsafe(FIRST_CAPACITY_BYTES);
  private at = 0;

  uint32(value: number): this {
    const at = this.advance(4);
    const { bytes } = this;
    bytes[at] = value >>> 24;
    bytes[at + 1] = value >>> 16;
    bytes[at + 2] = value >>> 8;
    bytes[at + 3] = value;
    return this;
  }

  uint64(value: number): this {
    return this.uint32(value / WORD).uint32(value);
  }

  bigUint64(value: bigint): this {
    const start = this.advance(8);
    this.bytes.writeBigUInt64BE(value, start);
    return this;
  }

  bool(value: boolean): this {
    return this.uint32(value ? 1 : 0);
  }

  optional<T>(value: T | undefined, write: (writer: this, value: T) => unknown): this {
    this.bool(value !== undefined);
    if (value !== undefined) write(this, value);
    return this;
  }

  /** A linked list. */
  list<T>(values: Iterable<T>, write: (writer: this, value: T) => unknown): this {
    for (const value of values) write(this.bool(true), value);
    return this.bool(false);
  }

  /** A large `value` must not change until the message is sent. */
  fixed(value: Buffer): this {
    if (value.length > MOST_COPIED_BYTES) {
      (this.finished ??= []).push(this.bytes.subarray(0, this.at), value);
      this.bytes = this.bytes.subarray(this.at);
      this.at = 0;
    } else {
      const start = this.advance(value.length);
      const { bytes } = this;
      if (value.length > MOST_LOOPED_BYTES) bytes.set(value, start);
      else for (let index = 0; index < value.length; index++) bytes[start + index] = value[index]!;
    }
    return this.pad(value.length);
  }

  opaque(value: Buffer): this {
    return this.uint32(value.length).fixed(value);
  }

  /** One character to a byte. */
  string(value: string): this {
    const start = this.uint32(value.length).advance(value.length);
    const { bytes } = this;
    if (value.length > MOST_LOOPED_BYTES) bytes.write(value, start, 'latin1');
    else for (let index = 0; index < value.length; index++) bytes[start + index] = value.charCodeAt(index);
    return this.pad(value.length);
  }

  parts(): Buffer[] {
    const last = this.bytes.subarray(0, this.at);
    return this.finished ? [...this.finished, last] : [last];
  }

  private pad(length: number): this {
    for (let at = this.advance(padding(length)); at < this.at; at++) this.bytes[at] = 0;
    return this;
  }

  private grow(length: number): void {
    const larger = Buffer.allocUnsafe(Math.max(FIRST_CAPACITY_BYTES, 4 * (this.at + length)));
    this.bytes.copy(larger, 0, 0, this.at);
    this.bytes = larger;
  }

  /** May replace `bytes`. */
  private advance(length: number): number {
    if (this.at + length > this.bytes.length) this.grow(length);
    this.at += length;
    return this.at - length;
  }
}
