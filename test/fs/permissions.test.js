import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { attrOf, handleOf, ok, statusOf } from '../support/nfs.js';
import { wholeFile } from '../support/system.js';

const { nfs, root } = await startCluster(wholeFile());
const owner = nfs.as({ uid: 10, gid: 10 });
const member = nfs.as({ uid: 11, gid: 11, groups: [5, 20] });
const other = nfs.as({ uid: 12, gid: 12 });
const X = Buffer.from('x');
let serial = 0;

const fileWith = (mode, directory = root) =>
  handleOf(nfs.create(directory, `f${serial++}`, { mode, uid: 10, gid: 20 }));
const directoryWith = (mode) => handleOf(nfs.mkdir(root, `d${serial++}`, { mode, uid: 10, gid: 20 }));
const modeOf = async (handle) => (await attrOf(nfs.getattr(handle))).mode;
const statuses = async (call) =>
  [await statusOf(call(owner)), await statusOf(call(member)), await statusOf(call(other))].join(' ');

test('owner, secondary group and others each get their own bits', async () => {
  const file = await fileWith(0o640);
  assert.equal(await statuses((user) => user.read(file, 0, 1)), 'OK OK ACCES');
  assert.equal(await statuses((user) => user.write(file, 0, X)), 'OK ACCES ACCES');
  assert.equal(await statuses((user) => user.setattr(file, { size: 0 })), 'OK ACCES ACCES');
  const granted = async (user, handle) => (await ok(user.access(handle))).granted;
  assert.deepEqual(
    await Promise.all([owner, member, other, nfs].map((user) => granted(user, file))),
    [0x0d, 0x01, 0, 0x0d],
  );
  const directory = await directoryWith(0o751);
  assert.deepEqual(
    await Promise.all([owner, member, other].map((user) => granted(user, directory))),
    [0x1f, 0x03, 0x02],
  );
  assert.equal(
    await statusOf(member.read(await fileWith(0o604), 0, 1)),
    'ACCES',
    'the group does not fall back on the bits for others',
  );
});

test('the owner may write a read-only file, and a program may be read by those who may run it', async () => {
  const file = await fileWith(0o411);
  assert.equal(await statuses((user) => user.write(file, 0, X)), 'OK ACCES ACCES');
  assert.equal(await statuses((user) => user.read(file, 0, 1)), 'OK OK OK');
  assert.equal((await ok(owner.access(file))).granted, 0x01);
});

test('a directory needs search to look up, read to list, and write to change', async () => {
  const directory = await directoryWith(0o714);
  const file = await handleOf(owner.create(directory, 'f'));
  assert.equal(await statuses((user) => user.lookup(directory, 'f')), 'OK OK ACCES');
  assert.equal(await statuses((user) => user.readdir(directory)), 'OK ACCES OK');
  assert.deepEqual(
    (await other.list(directory, { plus: true })).map(({ attr, handle }) => [attr, handle]),
    [[undefined, undefined]],
  );
  const refused = [
    member.create(directory, 'g'),
    member.mkdir(directory, 'g'),
    member.link(file, directory, 'g'),
    member.remove(directory, 'f'),
    member.rename(directory, 'f', directory, 'g'),
  ];
  assert.deepEqual(await Promise.all(refused.map(statusOf)), Array(5).fill('ACCES'));
});

test("in a sticky directory, only a file's owner or the directory's may take its name", async () => {
  const directory = await directoryWith(0o1777);
  await ok(member.create(directory, 'theirs', { mode: 0o666 }));
  await ok(other.create(directory, 'mine'));
  assert.equal(await statusOf(other.remove(directory, 'theirs')), 'PERM');
  assert.equal(await statusOf(other.rename(directory, 'theirs', directory, 'x')), 'PERM');
  assert.equal(await statusOf(other.rename(directory, 'mine', directory, 'theirs')), 'PERM');
  assert.deepEqual(
    [await statusOf(other.remove(directory, 'mine')), await statusOf(owner.remove(directory, 'theirs'))],
    ['OK', 'OK'],
  );
});

test('moving a directory to another parent needs write on the directory itself', async () => {
  const [from, to] = [await directoryWith(0o777), await directoryWith(0o777)];
  await ok(owner.mkdir(from, 'd'));
  assert.deepEqual(
    [await statusOf(other.rename(from, 'd', to, 'd')), await statusOf(other.rename(from, 'd', from, 'e'))],
    ['ACCES', 'OK'],
  );
});

test('a setgid directory gives its group to all, and its bit to directories', async () => {
  const directory = await directoryWith(0o2777);
  const made = await Promise.all(
    [
      other.mkdir(directory, 'd'),
      other.create(directory, 'f', { mode: 0o2755 }),
      member.create(directory, 'g', { mode: 0o2755 }),
    ].map(attrOf),
  );
  assert.deepEqual(
    made.map(({ gid, mode }) => [gid, mode]),
    [
      [20, 0o2755],
      [20, 0o755],
      [20, 0o2755],
    ],
  );
});

test('a write, a truncation or a chown clears the bits that run a program as someone else', async () => {
  const after = async (mode, change) => {
    const file = await fileWith(mode);
    await ok(change(file));
    return modeOf(file);
  };
  assert.equal(await after(0o6777, (file) => other.write(file, 0, X, { stable: false })), 0o777);
  assert.equal(await after(0o6777, (file) => other.setattr(file, { size: 1 })), 0o777);
  assert.equal(await after(0o6777, (file) => nfs.setattr(file, { uid: 11 })), 0o777);
  assert.equal(await after(0o6777, (file) => nfs.write(file, 0, X)), 0o6777);
  assert.equal(await after(0o2660, (file) => member.write(file, 0, X)), 0o2660);
  assert.equal(await after(0o2666, (file) => other.write(file, 0, X)), 0o666);
});

test('who may change mode, owner, group and times', async () => {
  const file = await fileWith(0o660);
  assert.equal(await statuses((user) => user.setattr(file, { mode: 0o664 })), 'OK PERM PERM');
  assert.equal(await statuses((user) => user.setattr(file, { uid: 11 })), 'PERM PERM PERM');
  assert.equal(await statuses((user) => user.setattr(file, { mtime: 5n })), 'OK PERM PERM');
  assert.equal(await statuses((user) => user.setattr(file, { atime: 'now', mtime: 'now' })), 'OK OK ACCES');
  await ok(owner.setattr(file, { mode: 0o2775 }));
  assert.equal(await modeOf(file), 0o775, 'setgid needs the group');
  assert.deepEqual(
    [await statusOf(owner.setattr(file, { gid: 5 })), await statusOf(owner.setattr(file, { gid: 10 }))],
    ['PERM', 'OK'],
  );
});

test('a SETATTR that asks for nothing, or for the ID -1, changes nothing', async () => {
  const file = await fileWith(0o600);
  const before = await attrOf(nfs.getattr(file));
  await Promise.all([ok(other.setattr(file, {})), ok(nfs.setattr(file, { uid: 2 ** 32 - 1, gid: 2 ** 32 - 1 }))]);
  assert.deepEqual(await attrOf(nfs.getattr(file)), before);
});

test('only root makes device nodes, or files for others', async () => {
  const directory = await directoryWith(0o777);
  assert.equal(await statusOf(owner.mknod(directory, 'disk', 'block', [8, 0])), 'PERM');
  const { uid, gid } = await attrOf(owner.create(directory, 'f', { uid: 0, gid: 0, mode: 0o4755 }));
  assert.deepEqual([uid, gid], [10, 10]);
});
