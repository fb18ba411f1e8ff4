// Misbehaves towards the node of test/bench/bad-neighbour.js until it is killed. It is a process of its own, so that
// its work does not delay the timing of the good client. Arguments: HABIT PORT CONNECTIONS DIRECTORY FILE, with the
// handles in hex.
import { once } from 'node:events';
import { connect } from 'node:net';
import { MIB } from '../support/bench.js';
import { encodeCall, LeanNfs, Procedure } from '../support/lean-nfs.js';
import { inParallel } from '../support/system.js';

const [habit, port, connections, ...handles] = process.argv.slice(2);
const [directory, file] = handles.map((hex) => Buffer.from(hex, 'hex'));
const FROM = { localAddress: '127.0.0.2' };
/** Far more than a node takes from one connection at a time, so the socket is never empty. */
const SMALL_CALLS = 2048;
const LARGE_CALLS = 64;
const DATA = Buffer.alloc(MIB, 2);

async function flood(width, call) {
  const client = await LeanNfs.open(Number(port), FROM);
  let calls = 0;
  console.log('started');
  await inParallel(width, width, async () => {
    for (;;) await call(client, calls++);
  });
}

/** The node is free to hang up on these. */
async function sendAndStop(count, bytes) {
  await inParallel(count, 16, async () => {
    const socket = connect({ host: '127.0.0.1', port: Number(port), ...FROM }).pause();
    await once(socket, 'connect');
    socket.on('error', () => {}).write(bytes);
  });
  console.log('started');
  // A paused socket does not keep a process alive.
  setInterval(() => {}, 60_000);
}

const reads = (count) =>
  Buffer.concat(Array.from({ length: count }, (_, xid) => encodeCall(xid, Procedure.read, [file, 0, 0, MIB])));
const mostOfAWrite = () => encodeCall(1, Procedure.write, [file, 0, 0, MIB, 0, DATA]).subarray(0, MIB - 1024);

await {
  getattrs: () => flood(SMALL_CALLS, (client) => client.getattr(file)),
  creates: () => flood(SMALL_CALLS, (client, index) => client.create(directory, `flood-${index}`)),
  writes: () => flood(LARGE_CALLS, (client, index) => client.write(file, (index % 256) * MIB, DATA, { stable: false })),
  unread: () => sendAndStop(1, reads(SMALL_CALLS)),
  'half-sent': () => sendAndStop(Number(connections), mostOfAWrite()),
  'many-unread': () => sendAndStop(Number(connections), reads(LARGE_CALLS)),
}[habit]();
