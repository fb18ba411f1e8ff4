import type { Runtime } from '../runtime/runtime.js';
import type { Transport } from './addresses.js';
import { FramingError } from './record-marking.js';
import { XdrError, XdrReader, XdrWriter } from './xdr.js';

// ONC RPC version 2, RFC 5531.

const RPC_VERSION = 2;
const CALL = 0;
const REPLY = 1;
const ACCEPTED = 0;
const DENIED = 1;
const Accept = {
  success: 0,
  noProgram: 1,
  wrongVersion: 2,
  noProcedure: 3,
  garbageArguments: 4,
  systemError: 5,
} as const;
const Denial = { wrongRpcVersion: 0, authentication: 1 } as const;
const BAD_CREDENTIAL = 1;

export const AUTH_NULL = 0;
export const AUTH_UNIX = 1;
const MOST_AUTH_BYTES = 400;
const MOST_MACHINE_NAME_BYTES = 255;
const MOST_GROUPS = 16;
const FIRST_UNPRIVILEGED_PORT = 1024;

export interface UnixCredential {
  readonly uid: number;
  readonly gid: number;
  readonly groups: readonly number[];
}

/** Where a call came from. */
export interface Peer {
  /** An IPv4 client has its dotted form, also on an IPv6 socket. */
  readonly address: string;
  readonly port: number;
  readonly transport: Transport;
  /** The address of ours that it called. */
  readonly called: string;
  readonly isGone: () => boolean;
}

/** Whether only root could have bound its port. */
export const isPrivileged = ({ port }: Pick<Peer, 'port'>): boolean => port < FIRST_UNPRIVILEGED_PORT;

/** What a call has from its connection. */
export interface Exchange {
  readonly peer: Peer;
  /** On the monotonic clock. */
  readonly arrivedMs: number;
  /** When a stall began that the call has sat through, if any did. */
  stalledSinceMs(): number | undefined;
  /**
   * Waits until the connection has room for a reply of `bytes`, at most once for a call. For a large one it gives
   * memory of that size, which is the call's until the reply has left.
   */
  reserve(bytes: number): Promise<Buffer | undefined>;
}

export interface Call {
  readonly exchange: Exchange;
  readonly xid: number;
  /** Undefined for AUTH_NULL. */
  readonly credential: UnixCredential | undefined;
  /** Their memory goes to another call once the handler has finished. */
  readonly args: XdrReader;
}

/** Writes its result to `reply`. It must read all its arguments before it acts. */
export type Handler = (call: Call, reply: XdrWriter) => Promise<void> | void;

export interface Procedure {
  /** In lower case. Metrics carry it, so it never changes. */
  readonly name: string;
  readonly handle: Handler;
}

/** One version of a program. */
export interface Program {
  readonly name: string;
  readonly number: number;
  readonly version: number;
  /** By procedure number. */
  readonly procedures: Readonly<Record<number, Procedure>>;
}

/** Thrown by a handler, to answer as if there were no such procedure. */
export class Unavailable extends Error {}

/** Number 0 of every program. */
export const NULL_PROCEDURE: Procedure = { name: 'null', handle: () => undefined };
/** What the meter is told of a program or procedure that is not ours. */
const UNKNOWN = 'unknown';

/** Answers one record. The reply begins with room for its record mark. */
export async function answer(
  { clock, meter }: Runtime,
  programs: readonly Program[],
  exchange: Exchange,
  record: Buffer,
): Promise<XdrWriter> {
  const args = new XdrReader(record);
  if (record.length < 6 * 4) throw new FramingError('a record too short to be a call');
  const xid = args.uint32();
  if (args.uint32() !== CALL) throw new FramingError('a record that is not a call');
  const [rpcVersion, number, version, index] = [args.uint32(), args.uint32(), args.uint32(), args.uint32()];
  const program = programs.find((candidate) => candidate.number === number && candidate.version === version);
  const procedure = program?.procedures[index];
  const credential = readCredential(args);
  let reply: XdrWriter;
  if (rpcVersion !== RPC_VERSION) reply = denied(xid, Denial.wrongRpcVersion).uint32(RPC_VERSION).uint32(RPC_VERSION);
  else if (credential === 'bad') reply = denied(xid, Denial.authentication).uint32(BAD_CREDENTIAL);
  else if (!procedure) reply = program ? accepted(xid, Accept.noProcedure) : noSuchProgram(xid, programs, number);
  else {
    try {
      await procedure.handle({ exchange, xid, credential, args }, (reply = accepted(xid, Accept.success)));
    } catch (error) {
      if (!(error instanceof XdrError || error instanceof Unavailable)) throw error;
      reply = accepted(xid, error instanceof XdrError ? Accept.garbageArguments : Accept.noProcedure);
    }
  }
  const { name = UNKNOWN } = program ?? programs.find((other) => other.number === number) ?? {};
  meter.answered(name, procedure?.name ?? UNKNOWN, clock.monotonicMs() - exchange.arrivedMs);
  return reply;
}

function noSuchProgram(xid: number, programs: readonly Program[], number: number): XdrWriter {
  const versions = programs.filter((program) => program.number === number).map(({ version }) => version);
  if (versions.length === 0) return accepted(xid, Accept.noProgram);
  return accepted(xid, Accept.wrongVersion)
    .uint32(Math.min(...versions))
    .uint32(Math.max(...versions));
}

function readCredential(message: XdrReader): UnixCredential | undefined | 'bad' {
  try {
    const flavor = message.choice(AUTH_UNIX + 1);
    const body = message.nested(MOST_AUTH_BYTES);
    // Neither flavor has anything in its verifier.
    message.uint32();
    message.skipOpaque(MOST_AUTH_BYTES);
    if (flavor === AUTH_NULL) return undefined;
    // A stamp and a machine name, which prove nothing.
    body.uint32();
    body.skipOpaque(MOST_MACHINE_NAME_BYTES);
    const credential = { uid: body.uint32(), gid: body.uint32(), groups: [] as number[] };
    for (let left = body.choice(MOST_GROUPS + 1); left > 0; left--) credential.groups.push(body.uint32());
    return credential;
  } catch {
    return 'bad';
  }
}

const replyTo = (xid: number): XdrWriter => new XdrWriter().uint32(0).uint32(xid).uint32(REPLY);
const accepted = (xid: number, status: number): XdrWriter =>
  replyTo(xid).uint32(ACCEPTED).uint32(AUTH_NULL).uint32(0).uint32(status);
const denied = (xid: number, reason: number): XdrWriter => replyTo(xid).uint32(DENIED).uint32(reason);

export const failedReply = (xid: number): XdrWriter => accepted(xid, Accept.systemError);
/** A message without the room for its record mark. */
export const datagramOf = (message: XdrWriter): Buffer => Buffer.concat(message.parts()).subarray(4);
export const xidOf = (record: Buffer): number | undefined => (record.length < 4 ? undefined : record.readUInt32BE());
export const isReply = (record: Buffer): boolean => record.length >= 8 && record.readUInt32BE(4) === REPLY;

/** A procedure of another server. */
export interface Remote {
  readonly program: number;
  readonly version: number;
  readonly procedure: number;
}

/** A call from root, up to its arguments. It begins with room for its record mark. */
export function callTo({ program, version, procedure }: Remote, xid: number): XdrWriter {
  const message = new XdrWriter().uint32(0).uint32(xid).uint32(CALL).uint32(RPC_VERSION);
  const root = new XdrWriter().uint32(0).string('etcfs').uint32(0).uint32(0).uint32(0);
  message.uint32(program).uint32(version).uint32(procedure);
  return message.uint32(AUTH_UNIX).opaque(Buffer.concat(root.parts())).uint32(AUTH_NULL).uint32(0);
}

/** The result in a reply. Throws `XdrError` if it has none. */
export function resultOf(record: Buffer): XdrReader {
  const reply = new XdrReader(record.subarray(4));
  if (reply.uint32() !== REPLY || reply.uint32() !== ACCEPTED) throw new XdrError('the call was denied');
  // Its verifier.
  reply.uint32();
  reply.skipOpaque(MOST_AUTH_BYTES);
  const status = reply.uint32();
  if (status !== Accept.success) throw new XdrError(`the call failed with RPC status ${status}`);
  return reply;
}
