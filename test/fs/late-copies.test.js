// A request is held up on its way from node A to etcd. Its client sends it to B, and has B's answer. That must stand.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { inspect } from 'node:util';
import { FileType } from '#etcfs/meta/inode.js';
import { FileLocks } from '#etcfs/nlm/file-locks.js';
import { gate, ROOT_INO, startFilesystem } from '../support/in-process.js';
import { wholeFile } from '../support/system.js';

const { addNode, raw } = await startFilesystem(wholeFile());
const [a, b] = [await addNode('a'), await addNode('b')];
const at = (name) => ({ directory: ROOT_INO, name });
const exists = async (name) => (await raw.get(`dirent:${ROOT_INO}/${name}`)) !== undefined;

/** `obstruct` runs before B has its copy, and `clear` before etcd has A's. Gives what B and then A answered. */
async function race(id, request, obstruct, clear) {
  const answer = async (node) =>
    request(node, await node.caller({ id })).then(
      (result) => (typeof result === 'string' ? result : 'OK'),
      (error) => error.errno ?? Promise.reject(error),
    );
  const held = gate();
  a.etcdTaps.txn = async (real, txn) => {
    if (inspect(txn, { depth: null }).includes(`done:${id}`)) await held.pass();
    return real(txn);
  };
  const late = answer(a);
  await held.reached;
  const obstacle = await obstruct();
  const first = await answer(b);
  await clear(obstacle);
  held.open();
  return [first, await late];
}

const creating = (name, rest) => (node, who) =>
  node.fs.namespace.create(who, { place: at(name), type: FileType.regular, attributes: {}, ...rest });
const nameComesAndGoes = (name) => [() => b.create(name), () => b.unlink(name)];

test('a create that was refused leaves no file when the name is free again', async () => {
  const answers = await race('create', creating('lock'), ...nameComesAndGoes('lock'));
  assert.deepEqual([answers, await exists('lock')], [['EEXIST', 'EEXIST'], false]);
});

for (const attributes of [{}, { size: 0 }]) {
  test(`a create with ${JSON.stringify(attributes)} that found its file does not bring it back`, async () => {
    const name = `reused${Object.keys(attributes)}`;
    const answers = await race(name, creating(name, { mayExist: true, attributes }), ...nameComesAndGoes(name));
    assert.deepEqual([answers, await exists(name)], [['OK', 'OK'], false]);
  });
}

test('a directory that was not empty stays when it is empty again', async () => {
  const directory = await b.mkdir('kept');
  const rmdir = (node, who) => node.fs.namespace.rmdir(who, at('kept'));
  const answers = await race(
    'rmdir',
    rmdir,
    () => b.create('inside', directory),
    () => b.unlink('inside', directory),
  );
  assert.deepEqual([answers, await exists('kept')], [['ENOTEMPTY', 'ENOTEMPTY'], true]);
});

test('a file lock that was denied is not taken when it is free again', async () => {
  const ino = await b.create('database');
  const locks = new Map([a, b].map((node) => [node, new FileLocks(node.store)]));
  const range = { start: 0n, end: 1n, exclusive: true };
  const asker = (caller, client) => ({ caller, ino, owner: { client, name: client, handle: '', svid: 1 } });
  const other = asker(await b.caller(), 'other');
  const answers = await race(
    'nlm',
    (node, who) => locks.get(node).lock(asker(who, 'mover'), range, 1),
    () => locks.get(b).lock(other, range, 1),
    () => locks.get(b).unlock(other, range),
  );
  assert.deepEqual([answers, await raw.keys('file_lock:')], [['denied', 'denied'], []]);
});

test('a damaged record of a request is an I/O error for that request, which changes nothing', async () => {
  for (const value of ['', '\0'.repeat(8), `${'\0'.repeat(8)}ENONSENSE`]) {
    await raw.plant({ 'done:damaged': value });
    await assert.rejects(creating('never')(a, await a.caller({ id: 'damaged' })), { errno: 'EIO' });
  }
  assert.equal(await exists('never'), false);
});
