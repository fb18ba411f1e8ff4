import { hash } from 'node:crypto';
import type { Logger } from 'pino';
import type { Filesystem } from '../fs/filesystem.js';
import type { Format } from '../meta/format.js';
import { FsError } from '../meta/fs-error.js';
import { NULL_PROCEDURE, type Call, type Handler, type Peer, type Program } from '../rpc/message.js';
import { messageOf } from '../runtime/refusal.js';
import { readHandle } from './codec.js';
import { credentialsUnder, ruleFor, type Export, type Rule } from './exports.js';
import * as files from './file-procedures.js';
import type { Handles } from './handles.js';
import * as listings from './listing-procedures.js';
import * as names from './name-procedures.js';
import { Body, type Context, type Procedure, type Reply } from './procedure.js';
import { Status, statusOf } from './status.js';

/** In the order of their numbers, from 1. */
const PROCEDURES: Readonly<Record<string, Procedure>> = {
  getattr: files.getattr,
  setattr: files.setattr,
  lookup: names.lookup,
  access: files.access,
  readlink: files.readlink,
  read: files.read,
  write: files.write,
  create: names.create,
  mkdir: names.mkdir,
  symlink: names.symlink,
  mknod: names.mknod,
  remove: names.remove,
  rmdir: names.rmdir,
  rename: names.rename,
  link: names.link,
  readdir: listings.readdir,
  readdirplus: listings.readdirplus,
  fsstat: files.fsstat,
  fsinfo: files.fsinfo,
  pathconf: files.pathconf,
  commit: files.commit,
};

/** NFS version 3, RFC 1813. */
export class NfsProgram implements Program {
  readonly name = 'nfs';
  readonly number = 100_003;
  readonly version = 3;
  readonly procedures: Program['procedures'];
  private readonly rules = new WeakMap<Peer, Map<Export, Rule | undefined>>();

  constructor(
    private readonly log: Logger,
    private readonly fs: Filesystem,
    private readonly handles: Handles,
    format: Format,
  ) {
    const fsid = Buffer.from(format.uuid.replaceAll('-', ''), 'hex').subarray(0, 8);
    const handler = (procedure: Procedure, index: number): Handler => {
      return async (call, xdr) => {
        const { status, write } = await this.carryOut(procedure, index + 1, call);
        write(new Body(xdr.uint32(status), fsid));
      };
    };
    this.procedures = [
      NULL_PROCEDURE,
      ...Object.entries(PROCEDURES).map(([name, procedure], index) => ({ name, handle: handler(procedure, index) })),
    ];
  }

  private async carryOut(procedure: Procedure, number: number, call: Call): Promise<Reply> {
    let context: Context | undefined;
    try {
      context = await this.admit(call, procedure.effect === 'changes-once' ? identify(call, number) : undefined);
      if (context.readOnly && procedure.effect !== 'reads') throw new FsError('EROFS');
      return await procedure.run(context, call.args);
    } catch (error) {
      const status = statusOf(error);
      if (status === Status.io) this.log.error({ ino: context?.ino, cause: messageOf(error) }, 'I/O error');
      const inode = context && (await this.fs.attributes.optional(context.ino));
      return { status, write: (body) => procedure.failure(body, inode) };
    }
  }

  private async admit({ exchange, credential, args }: Call, id: string | undefined): Promise<Context> {
    const { peer, stalledSinceMs, reserve } = exchange;
    const { fs, handles } = this;
    const target = handles.open(readHandle(args));
    const rule = this.ruleFor(target.export, peer);
    if (!rule) throw new FsError('EACCES');
    const { uid, gid, groups } = credentialsUnder(rule, credential);
    return {
      fs,
      caller: await fs.admit({
        uid,
        gid,
        groups,
        root: target.export.path,
        id,
        isAbandoned: peer.isGone,
        stalledSinceMs,
      }),
      reserve,
      ino: target.ino,
      readOnly: rule.readOnly,
      issue: (ino) => handles.issue(target.export, ino),
      open(handle) {
        const other = handles.open(handle);
        if (other.export !== target.export) throw new FsError('EXDEV');
        return other.ino;
      },
    };
  }

  private ruleFor(within: Export, peer: Peer): Rule | undefined {
    let known = this.rules.get(peer);
    if (!known) this.rules.set(peer, (known = new Map<Export, Rule | undefined>()));
    if (!known.has(within)) known.set(within, ruleFor(within, peer));
    return known.get(within);
  }
}

/** Leaves out the port, which a client may change when it connects again. */
function identify({ exchange, xid, credential, args }: Call, procedure: number): string {
  const content = Buffer.concat([Buffer.from(`${procedure} ${credential?.uid} `), args.rest()]);
  return `${exchange.peer.address}/${xid}/${hash('sha256', content).slice(0, 16)}`;
}
