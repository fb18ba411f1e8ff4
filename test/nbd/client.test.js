// The client against scripted servers, to see every byte that it sends.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { test } from 'node:test';
import { NbdClient } from '#etcfs/nbd/client.js';
import { Disconnected } from '#etcfs/nbd/protocol.js';
import { testRuntime } from '../support/in-process.js';
import { ABORT, be, DISC, GO, requestBytes, STARTTLS, string } from '../support/nbd.js';
import { cleanup } from '../support/system.js';

const option = (code, data = Buffer.alloc(0)) =>
  Buffer.concat([Buffer.from('IHAVEOPT'), be(4, code), be(4, data.length), data]);
const reply = (code, type, data = Buffer.alloc(0)) =>
  Buffer.concat([be(8, 0x3e889045565a9), be(4, code), be(4, type), be(4, data.length), data]);
const refusal = (code, reason) => reply(code, 2 ** 31 + reason);
const ASKS_TO_GO = option(GO, Buffer.concat([string(''), be(2, 2), be(2, 3), be(2, 2)]));

/** `heard` resolves, once the client has hung up, to all that it sent after its flags. */
async function connectTo(t, script, target = {}) {
  const server = createServer();
  await once(server.listen(0, '127.0.0.1'), 'listening');
  cleanup(t, () => void server.close());
  const heard = once(server, 'connection').then(async ([socket]) => {
    socket.write(Buffer.concat([Buffer.from('NBDMAGICIHAVEOPT\0\x03'), ...script]));
    return Buffer.concat(await socket.toArray()).subarray(4);
  });
  const { port } = server.address();
  return { heard, connecting: NbdClient.connect(testRuntime(t), { host: '127.0.0.1', port, name: '', ...target }) };
}

test('a client that is refused says ABORT before it hangs up', async (t) => {
  for (const [message, script, target, asked] of [
    [/not ready/, refusal(GO, 7), {}, ASKS_TO_GO],
    [/no such export/, refusal(GO, 6), {}, ASKS_TO_GO],
    [/TLS was refused/, refusal(STARTTLS, 2), { certificates: {} }, option(STARTTLS)],
  ]) {
    const { heard, connecting } = await connectTo(t, [script], target);
    await assert.rejects(connecting, message);
    assert.deepEqual(await heard, Buffer.concat([asked, option(ABORT)]));
  }
});

test('a server whose reply is malformed gets no further option', async (t) => {
  const { heard, connecting } = await connectTo(t, [reply(GO, 3, be(4, 0))]);
  await assert.rejects(connecting, Disconnected);
  assert(!(await heard).includes(option(ABORT)));
});

test('nothing is asked past the end of the export', { timeout: 10_000 }, async (t) => {
  const size = reply(GO, 3, Buffer.concat([be(2, 0), be(8, 4096), be(2, 5)]));
  const { heard, connecting } = await connectTo(t, [size, reply(GO, 1)]);
  const client = await connecting;
  await assert.rejects(client.read(4096, Buffer.alloc(512)), { code: 'EINVAL' });
  await assert.rejects(client.write(0, Buffer.alloc(8192)), { code: 'ENOSPC' });
  await client.close();
  assert.deepEqual(await heard, Buffer.concat([ASKS_TO_GO, requestBytes(DISC, 0, 0)]));
});

test('a name that the protocol cannot carry is not sent', async (t) => {
  for (const name of ['a\0', 'é'.repeat(2049)])
    await assert.rejects((await connectTo(t, [refusal(GO, 6)], { name })).connecting, /no NUL, and at most 4096 bytes/);
});
