import { FsError, type Errno } from './fs-error.js';
import type { Name } from './keys.js';

export const MAX_NAME_BYTES = 255;
export const DOT = '.' as Name;
export const DOT_DOT = '..' as Name;

export const isDots = (name: Name): boolean => name === DOT || name === DOT_DOT;

/** Empty, or with a byte that no name can have. */
export const isMalformed = (name: string): boolean => name === '' || name.includes('/') || name.includes('\0');

/** Whether a client could have made an entry of this name. */
export const isEntryName = (name: Name): boolean =>
  name.length <= MAX_NAME_BYTES && !isMalformed(name) && !isDots(name);

export function checkName(name: Name): void {
  if (name.length > MAX_NAME_BYTES) throw new FsError('ENAMETOOLONG');
  if (isMalformed(name)) throw new FsError('EINVAL');
}

/** For a name that is to be made or removed. */
export function checkOwnName(name: Name, ifDots: Errno): void {
  checkName(name);
  if (isDots(name)) throw new FsError(ifDots);
}
