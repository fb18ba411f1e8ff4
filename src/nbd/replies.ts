import type { Payload, Request } from './commands.js';
import { prose, u16, u32 } from './fields.js';
import * as nbd from './protocol.js';
import { Chunk, Command, NbdError } from './protocol.js';

/** A structured reply is always one chunk, which is all that `dontFragment` asks. */
export function encodeReply(request: Request, outcome: Payload | NbdError | void, structured: boolean): Buffer[] {
  const { cookie, command } = request;
  if (outcome instanceof NbdError) {
    if (!structured) return [simpleHeader(cookie, nbd.ERRNO[outcome.code])];
    const message = prose(outcome.message);
    return chunk(cookie, Chunk.error, [u32(nbd.ERRNO[outcome.code]), u16(message.length), message]);
  }
  if (structured && outcome) return chunk(cookie, outcome.chunk, [outcome.preface, ...outcome.parts]);
  if (structured && command === Command.read) return chunk(cookie, Chunk.none, []);
  return [simpleHeader(cookie, 0), ...(outcome?.parts ?? [])];
}

function simpleHeader(cookie: Buffer, errno: number): Buffer {
  const header = Buffer.allocUnsafe(nbd.SIMPLE_REPLY_BYTES);
  header.writeUInt32BE(nbd.SIMPLE_REPLY_MAGIC);
  header.writeUInt32BE(errno, 4);
  header.set(cookie, 8);
  return header;
}

function chunk(cookie: Buffer, type: number, parts: readonly Buffer[]): Buffer[] {
  const header = Buffer.allocUnsafe(20);
  header.writeUInt32BE(nbd.CHUNK_MAGIC);
  header.writeUInt16BE(nbd.LAST_CHUNK, 4);
  header.writeUInt16BE(type, 6);
  header.set(cookie, 8);
  header.writeUInt32BE(
    parts.reduce((sum, part) => sum + part.length, 0),
    16,
  );
  return [header, ...parts];
}
