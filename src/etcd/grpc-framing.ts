import type { ProtoWriter } from './protobuf.js';

/** A byte that says whether the message is compressed, then its length. */
const PREFIX_BYTES = 5;

/** The writer's message behind its prefix, without a copy. */
export function framed(writer: ProtoWriter): Buffer {
  const frame = writer.finish(PREFIX_BYTES);
  frame[0] = 0;
  frame.writeUInt32BE(frame.length - PREFIX_BYTES, 1);
  return frame;
}

/** Cuts a stream's chunks into messages. One that lies within a chunk is a view of it; a split one is joined once. */
export class MessageSplitter {
  private held: Buffer[] = [];
  private heldBytes = 0;
  /** How much must be held before it is worth another look. */
  private wantedBytes = PREFIX_BYTES;

  get isMidMessage(): boolean {
    return this.heldBytes > 0;
  }

  /** The messages that `chunk` completes. */
  push(chunk: Buffer): Buffer[] {
    const messages: Buffer[] = [];
    if (this.isMidMessage) {
      this.held.push(chunk);
      this.heldBytes += chunk.length;
      if (this.heldBytes < this.wantedBytes) return messages;
      chunk = Buffer.concat(this.held, this.heldBytes);
      this.held = [];
    }
    for (let at = 0; ; at += this.wantedBytes) {
      const leftBytes = chunk.length - at;
      this.wantedBytes = PREFIX_BYTES + (leftBytes < PREFIX_BYTES ? 0 : messageBytes(chunk, at));
      if (leftBytes < this.wantedBytes) {
        if (leftBytes > 0) this.held.push(chunk.subarray(at));
        this.heldBytes = leftBytes;
        return messages;
      }
      messages.push(chunk.subarray(at + PREFIX_BYTES, at + this.wantedBytes));
    }
  }
}

function messageBytes(chunk: Buffer, at: number): number {
  if (chunk[at] !== 0) throw new Error('the answer is not an uncompressed gRPC message');
  return chunk.readUInt32BE(at + 1);
}
