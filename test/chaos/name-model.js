import { findUnexplained } from './linearizability.js';

/** A tree of names as POSIX has it. Files are known by their handles, and `entries` maps `directory/name` to one. */
class Tree {
  constructor(root, directories, entries) {
    Object.assign(this, { root, directories, entries });
  }

  at = (directory, name) => this.entries.get(`${directory}/${name}`);
  namesOf = (file) => [...this.entries].filter(([, other]) => other === file).map(([path]) => path.split('/'));
  children = (directory) => [...this.entries].filter(([path]) => path.startsWith(`${directory}/`));
  isGone = (file) => file !== this.root && this.namesOf(file).length === 0;
  isDirectory = (file) => this.directories.has(file);

  isWithin(directory, ancestor) {
    const parent = this.namesOf(directory)[0]?.[0];
    return directory === ancestor || (parent !== undefined && this.isWithin(parent, ancestor));
  }

  set(directory, name, file) {
    if (file) this.entries.set(`${directory}/${name}`, file);
    else this.entries.delete(`${directory}/${name}`);
    return true;
  }
}

const making = (tree, [directory, name], { handle }) => ({
  refusals: { STALE: tree.isGone(directory), EXIST: tree.at(directory, name) },
  succeed: () => tree.isGone(handle) && tree.set(directory, name, handle),
});

const removing =
  (wantsDirectory) =>
  (tree, [directory, name]) => {
    const file = tree.at(directory, name);
    return {
      refusals: { STALE: tree.isGone(directory), NOENT: !file, ...replacing(tree, file, wantsDirectory) },
      succeed: () => tree.set(directory, name, undefined),
    };
  };

const replacing = (tree, victim, wantsDirectory) =>
  victim && {
    ISDIR: !wantsDirectory && tree.isDirectory(victim),
    NOTDIR: wantsDirectory && !tree.isDirectory(victim),
    NOTEMPTY: tree.children(victim).length > 0,
  };

/** By procedure: which errors apply, of which any may be given, and its effect if none does. */
const RULES = {
  create: making,
  mkdir: making,
  remove: removing(false),
  rmdir: removing(true),
  link: (tree, [file, directory, name]) => ({
    refusals: { STALE: tree.isGone(file) || tree.isGone(directory), EXIST: tree.at(directory, name) },
    succeed: () => tree.set(directory, name, file),
  }),
  rename(tree, [from, name, to, newName]) {
    const [file, victim] = [tree.at(from, name), tree.at(to, newName)];
    return {
      refusals: {
        STALE: tree.isGone(from) || tree.isGone(to),
        NOENT: !file,
        INVAL: file && tree.isWithin(to, file),
        ...(file && victim !== file && replacing(tree, victim, tree.isDirectory(file))),
      },
      succeed: () => victim === file || (tree.set(from, name, undefined) && tree.set(to, newName, file)),
    };
  },
  lookup: (tree, [directory, name], { handle }) => ({
    refusals: { STALE: tree.isGone(directory), NOENT: !tree.at(directory, name) },
    succeed: () => tree.at(directory, name) === handle,
  }),
  readdir: (tree, [directory], { names }) => ({
    refusals: { STALE: tree.isGone(directory) },
    succeed: () =>
      `${names.toSorted()}` ===
      `${['.', '..', ...tree.children(directory).map(([path]) => path.split('/')[1])].sort()}`,
  }),
  getattr: (tree, [file], { nlink }) => ({
    refusals: { STALE: tree.isGone(file) },
    succeed: () =>
      nlink ===
      (tree.isDirectory(file)
        ? 2 + tree.children(file).filter(([, child]) => tree.isDirectory(child)).length
        : tree.namesOf(file).length),
  }),
};

/** The first of the calls, all made at or below the empty directory `root`, that is not linearizable. */
export function findUnexplainedName(root, calls) {
  const made = calls.filter(({ procedure, status }) => procedure === 'mkdir' && status === 'OK');
  const directories = new Set([root, ...made.map(({ handle }) => handle)]);
  return findUnexplained(calls, '[]', (state, call) => {
    // Whether there was cause for it is judged as it arrives. Here it must have had no effect.
    if (call.status === 'NOSPC') return state;
    const tree = new Tree(root, directories, new Map(JSON.parse(state)));
    const { refusals, succeed } = RULES[call.procedure](tree, call.args, call);
    if (call.status !== 'OK') return refusals[call.status] ? state : undefined;
    if (Object.values(refusals).some(Boolean) || !succeed()) return undefined;
    return JSON.stringify([...tree.entries].sort());
  });
}
