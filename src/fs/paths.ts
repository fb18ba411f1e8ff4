import type { View } from '../meta/cache/view.js';
import { isErrno } from '../meta/fs-error.js';
import { ROOT_INO, type Ino, type Name } from '../meta/keys.js';
import { checkName } from '../meta/names.js';
import { entryAt } from '../meta/plans/remove.js';
import { ancestry } from '../meta/plans/rename.js';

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
