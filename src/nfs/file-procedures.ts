import { MAX_FILE_BYTES } from '../fs/attribute-rules.js';
import { MAX_NAME_BYTES } from '../fs/paths.js';
import { EXECUTE, READ, rightsOf, WRITE } from '../fs/permissions.js';
import { FsError } from '../meta/fs-error.js';
import { FileType, isDirectory, MAX_LINKS, typeOf, type Inode } from '../meta/inode.js';
import { BLOCK_BYTES } from '../storage/blocks.js';
import { readNewAttributes, readTime } from './codec.js';
import { ok, withAttributes, withChange, type Procedure } from './procedure.js';

export const MOST_TRANSFER_BYTES = 1 << 20;
const PREFERRED_LISTING_BYTES = 64 << 10;

const Stability = { unstable: 0, dataSync: 1, fileSync: 2 } as const;
const Access = { read: 1, lookup: 2, modify: 4, extend: 8, delete: 16, execute: 32 } as const;
/** Hard links, symlinks, the same limits everywhere, and times that can be set. */
const PROPERTIES = 0x1 | 0x2 | 0x8 | 0x10;

const SPECIAL_TYPES: readonly FileType[] = [FileType.block, FileType.character, FileType.socket, FileType.fifo];

/** What is written to such a file stays on the client, so a read-only export does not forbid it. */
const isSpecial = (inode: Inode): boolean => SPECIAL_TYPES.includes(typeOf(inode));

export const getattr: Procedure = {
  effect: 'reads',
  async run({ fs, ino }) {
    const inode = await fs.attributes.get(ino);
    return ok((body) => body.attributes(inode));
  },
  failure: () => undefined,
};

export const setattr: Procedure = {
  effect: 'changes-once',
  async run({ fs, caller, ino }, args) {
    const change = await fs.attributes.set(caller, {
      ino,
      wanted: readNewAttributes(args),
      guard: args.optional(readTime),
    });
    return ok((body) => body.change(change));
  },
  failure: withChange,
};

export const access: Procedure = {
  effect: 'reads',
  async run({ fs, caller, ino, readOnly }, args) {
    const asked = args.uint32();
    const current = await fs.attributes.optional(ino);
    const inode = current ?? (await fs.attributes.published(ino));
    const rights = rightsOf(caller, inode) & (readOnly && !isSpecial(inode) ? ~WRITE : ~0);
    const given = (needed: number, bits: number): number => ((rights & needed) === needed ? bits : 0);
    const granted = isDirectory(inode)
      ? given(EXECUTE, Access.lookup) | given(WRITE | EXECUTE, Access.modify | Access.extend | Access.delete)
      : given(EXECUTE, Access.execute) | given(WRITE, Access.modify | Access.extend);
    return ok((body) => body.optionalAttributes(current).xdr.uint32((granted | given(READ, Access.read)) & asked));
  },
  failure: withAttributes,
};

export const readlink: Procedure = {
  effect: 'reads',
  async run({ fs, ino }) {
    const { inode, target } = await fs.directories.readLink(ino);
    return ok((body) => body.optionalAttributes(inode).xdr.opaque(target));
  },
  failure: withAttributes,
};

export const read: Procedure = {
  effect: 'reads',
  async run({ fs, caller, ino, exchange }, args) {
    const [offset, count] = [Math.min(args.uint64(), MAX_FILE_BYTES), Math.min(args.uint32(), MOST_TRANSFER_BYTES)];
    // Reads that wait for a stuck peer must not take the room of reads of other files.
    await fs.attributes.recall(ino);
    const { data, inode } = await fs.reader.read(caller, ino, offset, count, await exchange.reserve(count));
    const atEnd = offset + data.length >= inode.size;
    return ok((body) => body.optionalAttributes(inode).xdr.uint32(data.length).bool(atEnd).opaque(data));
  },
  failure: withAttributes,
};

export const write: Procedure = {
  effect: 'changes',
  async run({ fs, caller, ino }, args) {
    const [offset, count, stable, sent] = [
      args.uint64(),
      args.uint32(),
      args.choice(3) !== Stability.unstable,
      args.opaque(),
    ];
    if (count > sent.length) throw new FsError('EINVAL');
    const data = sent.subarray(0, Math.min(count, MOST_TRANSFER_BYTES));
    // An empty write succeeds wherever it is.
    const written = await fs.writer.write(caller, { ino, offset: count === 0 ? 0 : offset, data, stable });
    const committed = stable ? Stability.fileSync : Stability.unstable;
    return ok((body) => body.change(written).xdr.uint32(data.length).uint32(committed).fixed(written.verifier));
  },
  failure: withChange,
};

export const commit: Procedure = {
  effect: 'reads',
  async run({ fs, ino }, args) {
    // An offset and a count. The whole file is published.
    args.fixed(12);
    const written = await fs.writer.commit(ino);
    return ok((body) => body.change(written).xdr.fixed(written.verifier));
  },
  failure: withChange,
};

export const fsstat: Procedure = {
  effect: 'reads',
  async run({ fs, ino }) {
    const inode = await fs.attributes.get(ino);
    const { totalBytes, freeBytes, usedFiles } = await fs.capacity();
    // Files have no limit of their own, and a 32-bit statfs fails on a huge one. A block each is a fair guess.
    const freeFiles = Math.max(1, Math.floor(freeBytes / BLOCK_BYTES));
    return ok((body) => {
      body.optionalAttributes(inode).xdr.uint64(totalBytes).uint64(freeBytes).uint64(freeBytes);
      const unchangedSeconds = 0;
      body.xdr
        .uint64(usedFiles + freeFiles)
        .uint64(freeFiles)
        .uint64(freeFiles)
        .uint32(unchangedSeconds);
    });
  },
  failure: withAttributes,
};

export const fsinfo: Procedure = {
  effect: 'reads',
  async run({ fs, ino }) {
    const inode = await fs.attributes.get(ino);
    // The largest, the preferred, and the multiple: for reads, then for writes.
    const transfers = [MOST_TRANSFER_BYTES, MOST_TRANSFER_BYTES, BLOCK_BYTES];
    const timeStep = { seconds: 0, nanos: 1 };
    return ok((body) => {
      const { xdr } = body.optionalAttributes(inode);
      for (const bytes of [...transfers, ...transfers, PREFERRED_LISTING_BYTES]) xdr.uint32(bytes);
      xdr.uint64(MAX_FILE_BYTES).uint32(timeStep.seconds).uint32(timeStep.nanos).uint32(PROPERTIES);
    });
  },
  failure: withAttributes,
};

export const pathconf: Procedure = {
  effect: 'reads',
  async run({ fs, ino }) {
    const inode = await fs.attributes.get(ino);
    const names = { refusesLong: true, onlyRootGivesAway: true, ignoresCase: false, keepsCase: true };
    return ok((body) => {
      const { xdr } = body.optionalAttributes(inode);
      xdr.uint32(MAX_LINKS).uint32(MAX_NAME_BYTES);
      xdr.bool(names.refusesLong).bool(names.onlyRootGivesAway).bool(names.ignoresCase).bool(names.keepsCase);
    });
  },
  failure: withAttributes,
};
