import type { View } from '../../meta/cache/view.js';
import { FileType, PERMISSION_BITS, SECTOR_BYTES, typeOf } from '../../meta/inode.js';
import * as keys from '../../meta/keys.js';
import type { Ino } from '../../meta/keys.js';
import type { Timestamp } from '../../meta/timestamp.js';
import { nameText } from './names.js';

type TypeName = keyof typeof FileType;

const TYPE_LETTERS: Record<TypeName, string> = {
  fifo: 'p',
  character: 'c',
  directory: 'd',
  block: 'b',
  regular: '-',
  symlink: 'l',
  socket: 's',
};
/** Set-user-ID, set-group-ID and sticky, each shown in place of an execute bit. */
const SPECIAL_BITS = [
  [0o4000, 's'],
  [0o2000, 's'],
  [0o1000, 't'],
] as const;

/** What `ls` and `stat` tell of an inode. */
export interface FileFacts {
  readonly ino: Ino;
  readonly type: TypeName;
  /** In octal. */
  readonly mode: string;
  readonly nlink: number;
  readonly uid: number;
  readonly gid: number;
  readonly size: number;
  readonly allocatedBytes: number;
  readonly atime: string;
  readonly mtime: string;
  readonly ctime: string;
  /** Of a symlink. Printable. */
  readonly target?: string | undefined;
}

export function factsOf(view: View, ino: Ino): FileFacts {
  const inode = view.stat(ino);
  const { nlink, uid, gid, size } = inode;
  const type = (Object.keys(FileType) as TypeName[]).find((name) => FileType[name] === typeOf(inode))!;
  const target = type === 'symlink' ? view.bytes(keys.symlink(ino)) : undefined;
  return {
    ino,
    type,
    mode: (inode.mode & PERMISSION_BITS).toString(8).padStart(4, '0'),
    nlink,
    uid,
    gid,
    size,
    allocatedBytes: inode.blocks * SECTOR_BYTES,
    atime: timeText(inode.atime),
    mtime: timeText(inode.mtime),
    ctime: timeText(inode.ctime),
    target: target && nameText(target.value.toString('latin1')),
  };
}

/** As `ls -l` shows it. */
export function modeText({ type, mode }: FileFacts): string {
  const bits = parseInt(mode, 8);
  const triples = SPECIAL_BITS.map(([special, letter], index) => {
    const rights = bits >> (6 - 3 * index);
    const execute = bits & special ? [letter.toUpperCase(), letter] : ['-', 'x'];
    return (rights & 4 ? 'r' : '-') + (rights & 2 ? 'w' : '-') + execute[rights & 1];
  });
  return TYPE_LETTERS[type] + triples.join('');
}

/** RFC 3339. A record can hold times that no calendar has, which stay seconds. */
function timeText({ seconds, nanos }: Timestamp): string {
  const fraction = `.${`${nanos}`.padStart(9, '0')}`;
  const date = new Date(seconds * 1000);
  return Number.isNaN(date.getTime()) ? seconds + fraction : date.toISOString().replace('.000', fraction);
}
