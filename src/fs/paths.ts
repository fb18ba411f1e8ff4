import type { View } from '../meta/cache/view.js';
import { FsError, isErrno, type Errno } from '../meta/fs-error.js';
import { ROOT_INO, type Ino, type Name } from '../meta/keys.js';
import { entryAt } from '../meta/plans/remove.js';
import { ancestry } from '../meta/plans/rename.js';

export const MAX_NAME_BYTES = 255;
export const DOT = '.' as Name;
export const DOT_DOT = '..' as Name;

export const isDots = (name: Name): boolean => name === DOT || name === DOT_DOT;

export function checkName(name: Name): void {
  if (name.length > MAX_NAME_BYTES) throw new FsError('ENAMETOOLONG');
  if (name === '' || name.includes('/') || name.includes('\0')) throw new FsError('EINVAL');
}

/** For a name that is to be made or removed. */
export function checkOwnName(name: Name, ifDots: Errno): void {
  checkName(name);
  if (isDots(name)) throw new FsError(ifDots);
}

/** The directory at a path. Symlinks are not followed. */
export function resolveDirectory(view: View, path: readonly Name[], from = ROOT_INO): Ino {
  const ino = path.reduce((directory, name) => {
    checkName(name);
    return entryAt(view, { directory, name }).ino;
  }, from);
  view.directory(ino);
  return ino;
}

/** Whether a directory is the one at the path `root`, or lies below it. */
export function isWithin(view: View, directory: Ino, root: readonly Name[]): boolean {
  try {
    return root.length === 0 || ancestry(view, directory).has(resolveDirectory(view, root));
  } catch (error) {
    if (isErrno(error, 'ENOENT') || isErrno(error, 'ENOTDIR')) return false;
    throw error;
  }
}

/** A directory's `..`, which is the directory itself where that would lead out of `root`. */
export function parentWithin(view: View, directory: Ino, root: readonly Name[]): Ino {
  const parent = view.parent(directory).ino;
  return isWithin(view, parent, root) ? parent : directory;
}
