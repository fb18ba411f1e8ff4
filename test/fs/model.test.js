import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { checkStore } from '../support/invariants.js';
import { attrOf, handleOf, ok } from '../support/nfs.js';
import { seeded } from '../support/seeded.js';
import { wholeFile } from '../support/system.js';

const NAMES = ['a', 'b', 'c', '\xc3\xa9', 'e\xcc\x81', '\xff'];
const STEPS = 400;

/** A plain POSIX tree. Each operation returns the status that it should have. */
class Model {
  root = { type: 'directory', entries: new Map(), links: 1 };

  add(directory, name, node) {
    if (directory.links === 0 || node.links === 0) return 'STALE';
    if (directory.entries.has(name)) return 'EXIST';
    if (node.entries && node.links > 0) return 'PERM';
    directory.entries.set(name, Object.assign(node, { links: (node.links ?? 0) + 1 }));
    return 'OK';
  }

  remove(directory, name, asDirectory) {
    if (directory.links === 0) return 'STALE';
    const node = directory.entries.get(name);
    if (!node) return 'NOENT';
    if (Boolean(node.entries) !== asDirectory) return asDirectory ? 'NOTDIR' : 'ISDIR';
    if (node.entries?.size > 0) return 'NOTEMPTY';
    directory.entries.delete(name);
    node.links--;
    return 'OK';
  }

  rename(from, name, to, newName) {
    if (from.links === 0 || to.links === 0) return 'STALE';
    const node = from.entries.get(name);
    if (!node) return 'NOENT';
    if (node === to.entries.get(newName)) return 'OK';
    const holds = (directory) => directory === to || [...(directory.entries?.values() ?? [])].some(holds);
    if (holds(node)) return 'INVAL';
    const replaced = to.entries.has(newName) ? this.remove(to, newName, Boolean(node.entries)) : 'OK';
    if (replaced !== 'OK') return replaced;
    from.entries.delete(name);
    to.entries.set(newName, node);
    return 'OK';
  }

  change(file, size, edit = () => {}) {
    if (file.links === 0) return 'STALE';
    edit((file.data = Buffer.concat([file.data, Buffer.alloc(size)], size)));
    return 'OK';
  }
}

async function compare(nfs, node) {
  const attr = await attrOf(nfs.getattr(node.handle));
  const children = [...(node.entries?.values() ?? [])];
  const nlink = node.entries ? 2 + children.filter(({ entries }) => entries).length : node.links;
  assert.deepEqual([attr.type, attr.nlink], [node.type, nlink]);
  if (node.data) assert((await nfs.contents(node.handle)).equals(node.data), `the contents of inode ${attr.ino}`);
  if (node.target) assert.equal((await ok(nfs.readlink(node.handle))).target, node.target);
  if (!node.entries) return;
  assert.deepEqual(await nfs.names(node.handle), [...node.entries.keys()].sort());
  for (const [name, child] of node.entries) {
    assert.deepEqual(await handleOf(nfs.lookup(node.handle, name)), child.handle);
    if (child.entries) assert.deepEqual(await handleOf(nfs.lookup(child.handle, '..')), node.handle);
    await compare(nfs, child);
  }
}

const cluster = await startCluster(wholeFile(), { nodes: 2, arena: '1M' });

for (const [seed, nodeCount] of [
  [1, 1],
  [2, 1],
  [3, 2],
]) {
  test(`seed ${seed}: random operations through ${nodeCount} of the nodes agree with a plain model`, async () => {
    const random = seeded(seed);
    const model = new Model();
    model.root.handle = await handleOf(cluster.nfs.mkdir(cluster.root, `seed${seed}`));
    const nodes = [model.root];
    const any = (has) => random.pick(nodes.filter((node) => has(node) && (node.links > 0 || random.chance(0.03))));
    const place = () => [any(({ entries }) => entries), random.pick(NAMES)];
    const length = () => random.pick([random.below(10), 4096 * random.below(4), random.below(20_000)]);
    const seen = new Set();

    for (let step = 0; step < STEPS; step++) {
      const { nfs } = cluster.nodes[random.below(nodeCount)];
      const [[directory, name], [other, otherName], file] = [place(), place(), any(({ data }) => data)];
      const making = (node, call) => [
        model.add(directory, name, node),
        call.then((reply) => (reply.handle && nodes.push(Object.assign(node, { handle: reply.handle })), reply)),
      ];
      const write = (offset = length() + length(), data = random.bytes(1 + length())) => [
        model.change(file, Math.max(file.data.length, offset + data.length), (all) => data.copy(all, offset)),
        nfs.write(file.handle, offset, data, { stable: random.chance(0.3) }),
      ];
      const rename = () => [
        model.rename(directory, name, other, otherName),
        nfs.rename(directory.handle, name, other.handle, otherName),
      ];
      const ofNames = [
        () => making({ type: 'file', data: Buffer.alloc(0) }, nfs.create(directory.handle, name)),
        () => making({ type: 'directory', entries: new Map() }, nfs.mkdir(directory.handle, name)),
        () =>
          step % 2
            ? making({ type: 'symlink', target: otherName }, nfs.symlink(directory.handle, name, otherName))
            : making({ type: 'fifo' }, nfs.mknod(directory.handle, name, 'fifo')),
        (node = any(() => true)) => [model.add(directory, name, node), nfs.link(node.handle, directory.handle, name)],
        () => [model.remove(directory, name, false), nfs.remove(directory.handle, name)],
        () => [model.remove(directory, name, true), nfs.rmdir(directory.handle, name)],
        ...[rename, rename, rename],
      ];
      const ofData = [
        write,
        write,
        write,
        write,
        (size = length() + length()) => [model.change(file, size), nfs.setattr(file.handle, { size })],
      ];
      const [expected, reply] = random.pick(file ? [...ofNames, ...ofData] : ofNames)();
      assert.equal((await reply).status, expected, `step ${step}`);
      seen.add(expected);
      if (file?.links > 0 && random.chance(0.3)) await compare(cluster.nodes[random.below(nodeCount)].nfs, file);
    }

    await compare(cluster.nfs, model.root);
    await cluster.node.restart('SIGTERM');
    await compare(cluster.nfs, model.root);
    checkStore(await cluster.raw.all());
    for (const status of ['OK', 'EXIST', 'NOENT', 'ISDIR', 'NOTDIR', 'NOTEMPTY', 'PERM'])
      assert(seen.has(status), `never saw ${status}`);
  });
}
