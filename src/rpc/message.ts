import { FramingError } from './record-marking.js';
import { XdrError, XdrReader, XdrWriter } from './xdr.js';

// ONC RPC version 2, RFC 5531.

const RPC_VERSION = 2;
const CALL = 0;
const REPLY = 1;
const ACCEPTED = 0;
const DENIED = 1;
const Accept = { success: 0, noProgram: 1, wrongVersion: 2, noProcedure: 3, garbageArguments: 4 } as const;
const Denial = { wrongRpcVersion: 0, authentication: 1 } as const;
const BAD_CREDENTIAL = 1;

export const AUTH_NULL = 0;
export const AUTH_UNIX = 1;
const MOST_AUTH_BYTES = 400;
const MOST_MACHINE_NAME_BYTES = 255;
const MOST_GROUPS = 16;

export interface UnixCredential {
  readonly uid: number;
  readonly gid: number;
  readonly groups: readonly number[];
}

/** The other end of a connection. */
export interface Peer {
  /** An IPv4 client has its dotted form, also on an IPv6 socket. */
  readonly address: string;
  readonly port: number;
  readonly isGone: () => boolean;
}

/** What a call has from its connection. */
export interface Exchange {
  readonly peer: Peer;
  /** When a stall began that the call has sat through, if any did, on the monotonic clock. */
  readonly stalledSinceMs: () => number | undefined;
  /** Waits until the connection has room for a large reply. At most once for a call. */
  readonly reserve: (bytes: number) => Promise<void>;
}

export interface Call {
  readonly exchange: Exchange;
  readonly xid: number;
  /** Undefined for AUTH_NULL. */
  readonly credential: UnixCredential | undefined;
  readonly args: XdrReader;
}

/** Writes its result to `reply`. It must read all its arguments before it acts. */
export type Handler = (call: Call, reply: XdrWriter) => Promise<void> | void;

export interface Program {
  readonly number: number;
  readonly version: number;
  /** By procedure number. */
  readonly handlers: readonly Handler[];
}

/** Answers one record. The reply begins with room for its record mark. */
export async function answer(programs: readonly Program[], exchange: Exchange, record: Buffer): Promise<XdrWriter> {
  const args = new XdrReader(record);
  if (record.length < 6 * 4) throw new FramingError('a record too short to be a call');
  const xid = args.uint32();
  if (args.uint32() !== CALL) throw new FramingError('a record that is not a call');
  if (args.uint32() !== RPC_VERSION) return denied(xid, Denial.wrongRpcVersion).uint32(RPC_VERSION).uint32(RPC_VERSION);
  const [number, version, procedure] = [args.uint32(), args.uint32(), args.uint32()];
  let credential: UnixCredential | undefined;
  try {
    credential = readAuthentication(args);
  } catch {
    return denied(xid, Denial.authentication).uint32(BAD_CREDENTIAL);
  }
  const program = programs.find((candidate) => candidate.number === number);
  if (!program) return accepted(xid, Accept.noProgram);
  if (program.version !== version)
    return accepted(xid, Accept.wrongVersion).uint32(program.version).uint32(program.version);
  const handler = program.handlers[procedure];
  if (!handler) return accepted(xid, Accept.noProcedure);
  try {
    const reply = accepted(xid, Accept.success);
    await handler({ exchange, xid, credential, args }, reply);
    return reply;
  } catch (error) {
    if (error instanceof XdrError) return accepted(xid, Accept.garbageArguments);
    throw error;
  }
}

function readAuthentication(message: XdrReader): UnixCredential | undefined {
  const flavor = message.choice(AUTH_UNIX + 1);
  const body = new XdrReader(message.opaque(MOST_AUTH_BYTES));
  // Neither flavor has anything in its verifier.
  message.uint32();
  message.opaque(MOST_AUTH_BYTES);
  if (flavor === AUTH_NULL) return undefined;
  // A stamp and a machine name, which prove nothing.
  body.uint32();
  body.opaque(MOST_MACHINE_NAME_BYTES);
  const credential = { uid: body.uint32(), gid: body.uint32(), groups: [] as number[] };
  for (let left = body.choice(MOST_GROUPS + 1); left > 0; left--) credential.groups.push(body.uint32());
  return credential;
}

const replyTo = (xid: number): XdrWriter => new XdrWriter().uint32(0).uint32(xid).uint32(REPLY);
const accepted = (xid: number, status: number): XdrWriter =>
  replyTo(xid).uint32(ACCEPTED).uint32(AUTH_NULL).uint32(0).uint32(status);
const denied = (xid: number, reason: number): XdrWriter => replyTo(xid).uint32(DENIED).uint32(reason);
