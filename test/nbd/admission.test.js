import assert from 'node:assert/strict';
import { test } from 'node:test';
import { nbdServerOptions } from '#etcfs/cli/nbd-options.js';
import { NbdServer } from '#etcfs/nbd/server.js';
import { makeCertificates } from '../support/certificates.js';
import { testRuntime } from '../support/in-process.js';
import { RawNbd, STARTTLS } from '../support/nbd.js';
import { cleanup, inParallel } from '../support/system.js';

const LISTEN = { host: '127.0.0.1', port: 0 };

/** Its timers fire only when the test says so. */
async function startServer(t, flags = {}) {
  const timers = [];
  const clock = { after: (ms, fire) => (timers.push({ ms, fire }), () => {}) };
  const server = new NbdServer({ ...testRuntime(t), clock }, nbdServerOptions(LISTEN, flags));
  cleanup(t, () => server.close());
  server.serve({ names: [] });
  return { server, timers, port: (await server.listen()).port };
}

test('with no list given, only loopback is allowed', () => {
  const { allowed } = nbdServerOptions(LISTEN, {});
  const clients = ['127.0.0.1', '127.9.9.9', '::1', '10.0.0.1', '128.0.0.1', '::2'];
  const admitted = clients.filter((client) => allowed.some(({ matches }) => matches(client)));
  assert.deepEqual(admitted, ['127.0.0.1', '127.9.9.9', '::1']);
});

test('a handshake ends after 30 s, or when the server stops, even in the middle of starting TLS', async (t) => {
  const path = makeCertificates(t);
  const { server, timers, port } = await startServer(t, { nbdCert: path('server.crt'), nbdKey: path('server.key') });
  const [slow, stopped] = [await RawNbd.greet(t, port), await RawNbd.greet(t, port)];
  for (const client of [slow, stopped]) assert.equal((await client.option(STARTTLS))[0].type, 'ACK');
  assert.equal(timers[0].ms, 30_000);
  timers[0].fire();
  await assert.rejects(slow.take(1), /closed/);
  await server.drain();
  await assert.rejects(stopped.take(1), /closed/);
});

test('the connection after 2,048 is refused', async (t) => {
  const { port } = await startServer(t);
  await inParallel(2048, 64, () => RawNbd.greet(t, port));
  await assert.rejects(RawNbd.greet(t, port), /closed/);
});
