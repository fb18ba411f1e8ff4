import assert from 'node:assert/strict';
import { test } from 'node:test';
import { RpcServer } from '#etcfs/rpc/server.js';
import { testRuntime } from '../support/in-process.js';
import { callMessage } from '../support/nfs.js';
import { cleanup, eventually, inParallel } from '../support/system.js';
import { record, Tcp } from '../support/tcp.js';

test("connections that stop within a call or a reply are closed, and their client's others go on", async (t) => {
  const server = new RpcServer(testRuntime(t));
  cleanup(t, () => server.close());
  let made = 0;
  const large = async ({ exchange }, reply) =>
    void (reply.opaque((await exchange.reserve(1 << 20)).alignedAtStart()), made++);
  const procedures = [() => {}, large].map((handle) => ({ name: 'some', handle }));
  server.serve([{ name: 'one', number: 1, version: 3, procedures }]);
  const { port } = await server.listen({ host: '127.0.0.1', port: 0 });
  const [idle, writer, reader, ...stuck] = await inParallel(71, 1, () => Tcp.open(port));
  cleanup(t, () => [idle, writer, reader, ...stuck].forEach((tcp) => tcp.close()));
  const call = (procedure, args) => callMessage({ xid: 1, program: 1, procedure, args });
  const write = call(0, Buffer.alloc(1 << 20));

  for (const { socket } of stuck.slice(4)) socket.write(record(write).subarray(0, 100));
  for (const { socket } of stuck.slice(0, 4)) socket.pause().write(Buffer.concat(Array(60).fill(record(call(1)))));
  await eventually('replies', () => made >= 48);
  await idle.call(call(0));
  const [, read] = await Promise.all([writer.call(write), reader.call(call(1))]);
  await Promise.all(stuck.slice(4).map(({ closed }) => closed));
  await eventually('the deaf to be closed', () => server.connections.size === 3);
  assert(read.length > 1 << 20);
  await idle.call(call(0));
});
