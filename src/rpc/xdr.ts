const WORD = 2 ** 32;
const FIRST_CAPACITY_BYTES = 256;
/** Larger data is sent from where it lies. */
const MOST_COPIED_BYTES = 8192;

const padding = (length: number): number => -length & 3;

/** The bytes are not what the protocol says comes next. */
export class XdrError extends Error {}

/** Reads RFC 4506 values. The buffers that it returns are views of its input. */
export class XdrReader {
  private at = 0;

  constructor(private readonly bytes: Buffer) {}

  uint32(): number {
    return this.bytes.readUInt32BE(this.advance(4));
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

  /** One character to a byte. */
  string(mostBytes = Infinity): string {
    return this.opaque(mostBytes).toString('latin1');
  }

  /** What has not been read. */
  rest(): Buffer {
    return this.bytes.subarray(this.at);
  }

  private advance(length: number): number {
    if (length > this.bytes.length - this.at) throw new XdrError('the message ends early');
    this.at += length;
    return this.at - length;
  }
}

export class XdrWriter {
  private readonly finished: Buffer[] = [];
  private bytes = Buffer.allocUnsafe(FIRST_CAPACITY_BYTES);
  private at = 0;

  uint32(value: number): this {
    const start = this.advance(4);
    this.bytes.writeUInt32BE(value, start);
    return this;
  }

  uint64(value: number): this {
    return this.uint32(Math.floor(value / WORD)).uint32(value % WORD);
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
      this.finished.push(this.bytes.subarray(0, this.at), value);
      this.bytes = this.bytes.subarray(this.at);
      this.at = 0;
    } else {
      const start = this.advance(value.length);
      this.bytes.set(value, start);
    }
    return this.pad(value.length);
  }

  opaque(value: Buffer): this {
    return this.uint32(value.length).fixed(value);
  }

  /** One character to a byte. */
  string(value: string): this {
    const start = this.uint32(value.length).advance(value.length);
    this.bytes.write(value, start, 'latin1');
    return this.pad(value.length);
  }

  parts(): Buffer[] {
    return [...this.finished, this.bytes.subarray(0, this.at)];
  }

  private pad(length: number): this {
    for (let at = this.advance(padding(length)); at < this.at; at++) this.bytes[at] = 0;
    return this;
  }

  /** May replace `bytes`. */
  private advance(length: number): number {
    if (this.at + length > this.bytes.length) {
      const larger = Buffer.allocUnsafe(Math.max(FIRST_CAPACITY_BYTES, 4 * (this.at + length)));
      this.bytes.copy(larger, 0, 0, this.at);
      this.bytes = larger;
    }
    this.at += length;
    return this.at - length;
  }
}
