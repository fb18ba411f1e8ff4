import { put, remove } from '../../etcd/requests.js';
import type { View } from '../cache/view.js';
import { FsError } from '../fs-error.js';
import * as keys from '../keys.js';
import type { Ino, Name } from '../keys.js';
import { checkName } from '../names.js';
import { combine, type Plan } from '../plan.js';
import type { Timestamps } from '../timestamp.js';
import { planLinks } from './inode-change.js';

export const MAX_VALUE_BYTES = 65_536;

/** Setting this is a command, and stores nothing. */
export const PUBLISH_XATTR = 'user.etcfs.publish' as Name;

export interface XattrChange {
  readonly ino: Ino;
  readonly name: Name;
  /** Undefined removes the attribute. */
  readonly value: Buffer | undefined;
  readonly uid: number;
}

export function planXattr(view: View, { ino, name, value, uid }: XattrChange, timestamps: Timestamps): Plan {
  checkName(name);
  if (name === PUBLISH_XATTR) throw new FsError('EINVAL');
  if (value && value.length > MAX_VALUE_BYTES) throw new FsError('E2BIG');
  if (name.startsWith('trusted.') && uid !== 0) throw new FsError('EPERM');
  const inode = view.inode(ino);
  const key = keys.xattr(ino, name);
  if (!value && !view.bytes(key)) throw new FsError('ENODATA');
  return combine(planLinks(inode, 0, timestamps), { checks: [], writes: [value ? put(key, value) : remove(key)] });
}
