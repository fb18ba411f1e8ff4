import type { Logger } from 'pino';
import type { Format } from '../meta/format.js';
import { FsError } from '../meta/fs-error.js';
import { NULL_PROCEDURE, type Call, type Handler, type Peer, type Program } from '../rpc/message.js';
import { messageOf } from '../runtime/refusal.js';
import { identify, type Admission } from './admission.js';
import { readHandle } from './codec.js';
import * as files from './file-procedures.js';
import * as listings from './listing-procedures.js';
import * as names from './name-procedures.js';
import { Body, type Context, type Procedure, type Reply } from './procedure.js';
import { Status, statusOf } from './status.js';

export const NFS = { number: 100_003, version: 3 } as const;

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
  readonly number = NFS.number;
  readonly version = NFS.version;
  readonly procedures: Program['procedures'];

  /** Linux asks for FSINFO before a mount returns, and `onMount` is awaited then. */
  constructor(
    private readonly log: Logger,
    private readonly admission: Admission,
    format: Format,
    onMount: (peer: Peer) => Promise<void> = () => Promise.resolve(),
  ) {
    const fsid = Buffer.from(format.uuid.replaceAll('-', ''), 'hex').subarray(0, 8);
    const handler = (procedure: Procedure, index: number): Handler => {
      return async (call, xdr) => {
        if (procedure === files.fsinfo) await onMount(call.exchange.peer);
        const { status, write } = await this.carryOut(procedure, index + 1, call);
        await admission.fs.settled();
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
      const inode = context && (await context.fs.attributes.optional(context.ino));
      return { status, write: (body) => procedure.failure(body, inode) };
    }
  }

  private async admit(call: Call, id: string | undefined): Promise<Context> {
    const { admission } = this;
    const admitted = await admission.admit(call, readHandle(call.args), id);
    return {
      fs: admission.fs,
      caller: admitted.caller,
      exchange: call.exchange,
      ino: admitted.ino,
      readOnly: admitted.rule.readOnly,
      writeHandle: (xdr, ino) => admission.handles.write(xdr, admitted.within.prefix, ino),
      open: (handle) => admission.admitAnother(admitted, handle),
    };
  }
}
