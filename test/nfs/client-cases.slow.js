// What ordinary clients do to files and directories. docs/clients.md says where their other habits are tested.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { put, remove, txn } from '#etcfs/etcd/requests.js';
import { encodeInode, FileType } from '#etcfs/meta/inode.js';
import { newInode } from '#etcfs/meta/plans/create.js';
import { encodeUint64 } from '#etcfs/meta/records.js';
import { startCluster } from '../support/cluster.js';
import { etcdClient } from '../support/in-process.js';
import { attrOf, handleOf, ok, statusOf } from '../support/nfs.js';
import { inParallel, wholeFile } from '../support/system.js';

/** Of the 50,000 names, the share that goes by REMOVE and not straight from etcd. 1 takes far longer. */
const REMOVE_EVERY = Number(process.env.REMOVE_EVERY ?? 25);

const whole = wholeFile();
const { nodes, root, etcd, raw } = await startCluster(whole, { nodes: 2 });
const [a, b] = nodes.map(({ nfs }) => nfs);
const [OWNER, OTHER] = [7, 8].map((uid) => ({ uid, gid: uid }));
const bytes = (text) => Buffer.from(text);
const nanosOf = ({ atime, mtime }) => [atime, mtime];

test('a listing that changes nodes, while names come and go, gives each unchanged name once', async () => {
  const directory = await handleOf(a.mkdir(root, 'changing'));
  const make = (name) => ok(a.create(directory, name)).then(() => name);
  const [kept, doomed] = await Promise.all(
    ['kept', 'doomed'].map((kind) => inParallel(150, 32, (index) => make(`${kind}${index}`))),
  );
  const seen = [];
  for (let page, pages = 0; !page?.eof; pages++) {
    const from = { cookie: page?.entries.at(-1).cookie, verifier: BigInt(pages), count: 2048, plus: pages % 3 === 0 };
    page = await ok([a, b][pages % 2].readdir(directory, from));
    seen.push(...page.entries.map(({ name }) => name));
    await Promise.all([make(`new${pages}`), ...doomed.splice(0, 15).map((name) => ok(b.remove(directory, name)))]);
  }
  assert.deepEqual(seen.filter((name) => name.startsWith('kept')).sort(), kept.sort());
  assert.equal(new Set(seen).size, seen.length);
});

test('rm -rf empties a directory of 50,000 names in one pass, deleting while it lists', async () => {
  const [NAMES, FIRST_INO] = [50_000, 1_000_000];
  const { handle: directory, attr } = await ok(a.mkdir(root, 'large'));
  const client = etcdClient(whole, etcd);
  async function change(operations) {
    const groups = [];
    while (operations.length > 0) groups.push(txn([], operations.splice(0, 64)));
    await client.txn(txn([], [...groups, put('head', Buffer.alloc(0))]));
  }
  const file = (ino) => newInode({ ino, mode: FileType.regular, uid: 0, gid: 0 }, { seconds: 1, nanos: 0 });
  const keysOf = (ino) => [`dirent:${attr.ino}/f${ino}`, `inode:${ino}`];
  const planted = (ino) => [put(keysOf(ino)[0], encodeUint64(ino)), put(keysOf(ino)[1], encodeInode(file(ino)))];
  for (let first = FIRST_INO; first < FIRST_INO + NAMES; first += 500)
    await change(Array.from({ length: 500 }, (_, at) => planted(first + at)).flat());

  let listed = 0;
  for (let page; !page?.eof;) {
    page = await ok(a.readdir(directory, { cookie: page?.entries.at(-1).cookie, count: 16_384 }));
    const files = page.entries.filter(({ name }) => name.startsWith('f')).reverse();
    listed += files.length;
    const [asked, rest] = [true, false].map((is) => files.filter((_, at) => (at % REMOVE_EVERY === 0) === is));
    await change(rest.flatMap(({ ino }) => keysOf(ino).map((key) => remove(key))));
    await inParallel(asked.length, 100, (at) => ok(a.remove(directory, asked[at].name)));
  }
  assert.deepEqual([listed, await raw.keys(`dirent:${attr.ino}/`)], [NAMES, []]);
  await ok(a.rmdir(root, 'large'));
});

test('an EXCLUSIVE create that is retried, under a new XID and on another node, succeeds with sane times', async () => {
  const verifier = Buffer.alloc(8, 0xff);
  const first = await ok(a.create(root, 'exclusive', { verifier }));
  const again = await ok(b.create(root, 'exclusive', { verifier }));
  assert.deepEqual([again.handle, nanosOf(again.attr)], [first.handle, nanosOf(first.attr)]);
  for (const nanos of nanosOf(again.attr)) assert(Math.abs(Number(nanos / 1_000_000n) - Date.now()) < 600_000);
  assert.equal(await statusOf(b.create(root, 'exclusive', { verifier: 'another!' })), 'EXIST');
});

test('the owner writes a file that it created with mode 0444, as git does, and nobody else may', async () => {
  const objects = await handleOf(a.mkdir(root, 'objects', { mode: 0o777 }));
  const file = await handleOf(a.as(OWNER).create(objects, 'blob', { mode: 0o444 }));
  await ok(a.as(OWNER).write(file, 0, bytes('blobs')));
  await ok(b.as(OWNER).setattr(file, { size: 4 }));
  assert.equal(await statusOf(a.as(OTHER).write(file, 0, bytes('x'))), 'ACCES');
  assert.deepEqual([`${await b.contents(file)}`, (await ok(a.as(OWNER).access(file))).granted], ['blob', 0x01]);
});

test('a file that may only be executed may be read', async () => {
  const file = await handleOf(a.create(root, 'program', { mode: 0o711 }));
  await ok(a.write(file, 0, bytes('ELF')));
  assert.deepEqual(
    [`${await b.as(OTHER).contents(file)}`, (await ok(b.as(OTHER).access(file))).granted],
    ['ELF', 0x20],
  );
  await ok(a.setattr(file, { mode: 0o700 }));
  assert.equal(await statusOf(b.as(OTHER).read(file, 0, 3)), 'ACCES');
});

test('names are bytes: not UTF-8, or differing only in Unicode form or case', async () => {
  const directory = await handleOf(a.mkdir(root, 'names'));
  const utf8 = ['caf\u00e9', 'cafe\u0301', 'CAF\u00c9', 'caf\ufffd'].map((name) => bytes(name).toString('latin1'));
  const names = [...utf8, 'caf\xe9', 'caf\xe8', '\xff\xfe', '\xc0\xaf', ' ', 'line\nbreak', '\\'];
  const handles = await Promise.all(names.map((name) => handleOf(a.create(directory, name))));
  assert.deepEqual(await b.names(directory), names.toSorted());
  assert.deepEqual(await Promise.all(names.map((name) => handleOf(b.lookup(directory, name)))), handles);
  await ok(b.remove(directory, 'caf\xe9'));
  assert.deepEqual(await a.names(directory), names.filter((name) => name !== 'caf\xe9').sort());
});

test('a file that is created through one node is listed through another, whose directory has a new mtime', async () => {
  const directory = await handleOf(a.mkdir(root, 'shared'));
  for (let count = 1; count <= 20; count++) {
    const before = await attrOf(b.getattr(directory));
    await ok(a.create(directory, `f${count}`));
    assert.equal((await b.names(directory)).length, count);
    assert.notEqual((await attrOf(b.getattr(directory))).mtime, before.mtime);
  }
});

test('a retransmitted SETATTR of times does not undo a later change, here or on another node', async () => {
  const file = await handleOf(a.create(root, 'touched'));
  for (const [xid, again] of [a, b, a].entries()) {
    await ok(a.withXid(xid).setattr(file, { mtime: 5n }));
    const { wcc } = await ok(a.write(file, 0, bytes('x'), { stable: false }));
    await ok(again.withXid(xid).setattr(file, { mtime: 5n }));
    assert.equal((await attrOf(a.getattr(file))).mtime, wcc.after.mtime);
  }
});

test('handles and nanoseconds are kept across a rename and a restart', async () => {
  const directory = await handleOf(a.mkdir(root, 'before'));
  const file = await handleOf(a.create(directory, 'file'));
  const times = { atime: 1n, mtime: 4_294_967_295_999_999_999n };
  await ok(a.write(file, 0, bytes('kept')));
  await ok(b.rename(directory, 'file', root, 'moved'));
  await ok(b.rename(root, 'before', await handleOf(b.mkdir(root, 'elsewhere')), 'after'));
  for (const handle of [file, directory]) await ok(a.setattr(handle, times));
  await ok(a.commit(file));
  await nodes[0].restart('SIGKILL');
  for (const handle of [file, directory]) assert.deepEqual(nanosOf(await attrOf(a.getattr(handle))), nanosOf(times));
  assert.deepEqual([`${await a.contents(file)}`, await a.names(directory)], ['kept', []]);
});
