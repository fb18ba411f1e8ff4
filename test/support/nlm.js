// An NLM client, and the daemons of its host, for what Linux cannot be made to do. It shares no code with the server.
import { once } from 'node:events';
import { createServer } from 'node:net';
import { Decoder, Nfs, opaque, ROOT, xdr } from './nfs.js';
import { cleanup, eventually } from './system.js';
import { record } from './tcp.js';
import { boundSocket } from './udp.js';

export const NLM = 100021;
export const NSM = 100024;
export const PORTMAP = 100000;
const STATUS = ['GRANTED', 'DENIED', 'NOLOCKS', 'BLOCKED', 'GRACE', 'DEADLOCK', 'ROFS', 'STALE', 'FBIG', 'FAILED'];
const LOCKD_PORT = 4045;

const holder = (d) => ({ exclusive: d.bool(), svid: d.word(), owner: d.text(), start: d.long(), length: d.long() });
const result = (d) => ({ cookie: d.text(), status: STATUS[d.word()] });
function testResult(d) {
  const head = result(d);
  return head.status === 'DENIED' ? { ...head, holder: holder(d) } : head;
}

/** One process on a client. A range is `{ start, length, exclusive }`, and by default all of the file, exclusively. */
export class Locker {
  #cookies = 0;

  constructor(transport, { name = 'client', svid = 1, state = 3, user = ROOT, xid, isAsync = false } = {}) {
    this.transport = transport;
    this.self = { name, svid, state, user, xid, isAsync };
  }

  with(changes, transport = this.transport) {
    return new Locker(transport, { ...this.self, ...changes });
  }

  rpc(procedure, args, decode = () => undefined, [program, version] = [NLM, 4]) {
    return new Nfs(this.transport, this.self.user, this.self.xid).rpc(program, procedure, args, decode, version);
  }

  /** With `isAsync` it sends the `_MSG` form, and resolves to the cookie that the `_RES` will have. */
  async #ask(procedure, args, decode = (d) => result(d).status) {
    const cookie = `c${this.self.xid ?? `${this.self.svid}.${++this.#cookies}`}`;
    if (!this.self.isAsync) return this.rpc(procedure, [opaque(cookie), args], decode);
    await this.rpc(procedure + 5, [opaque(cookie), args]);
    return cookie;
  }

  #subject = (file) => [opaque(this.self.name), opaque(file), opaque(`${this.self.svid}@${this.self.name}`)];
  #lock = (file, { start = 0, length = 0 }) => [this.#subject(file), this.self.svid, BigInt(start), BigInt(length)];

  /** Resolves to who is in the way, or else to the status. */
  test(file, { exclusive = true, ...range } = {}) {
    return this.#ask(1, [exclusive, this.#lock(file, range)], (d) => {
      const { holder, status } = testResult(d);
      return holder ?? status;
    });
  }
  lock(file, { exclusive = true, block = false, reclaim = false, monitored = true, ...range } = {}) {
    return this.#ask(monitored ? 2 : 22, [block, exclusive, this.#lock(file, range), reclaim, this.self.state]);
  }
  cancel(file, { exclusive = true, ...range } = {}) {
    return this.#ask(3, [true, exclusive, this.#lock(file, range)]);
  }
  unlock(file, range = {}) {
    return this.#ask(4, this.#lock(file, range));
  }
  granted(file) {
    return this.#ask(5, [true, this.#lock(file, {})]);
  }
  share(file, { access, deny }, procedure = 20) {
    return this.#ask(procedure, [this.#subject(file), deny, access, false], (d) => [result(d).status, d.word()][0]);
  }
  unshare(file) {
    return this.share(file, { access: 0, deny: 0 }, 21);
  }
  answerGrant(cookie, status) {
    return this.rpc(15, [opaque(cookie), STATUS.indexOf(status)]);
  }
  freeAll() {
    return this.rpc(23, [opaque(this.self.name), 0]);
  }
  notify() {
    return this.rpc(6, [opaque(this.self.name), this.self.state], undefined, [NSM, 1]);
  }
}

function grant(d) {
  const [cookie, exclusive, name, file] = [d.text(), d.bool(), d.text(), d.opaque(), d.text()];
  return { cookie, exclusive, name, file, svid: d.word(), start: d.long(), length: d.long() };
}

/**
 * The portmapper and lock daemon of a client at `address`. `onGrant` gives the status for a GRANTED, or nothing for
 * no reply.
 */
export async function startClientHost(t, address) {
  const calls = [];
  const host = {
    calls,
    onGrant: () => 'GRANTED',
    /** Waits for a call, and takes it out of `calls`. */
    async next(procedure) {
      const index = () => calls.findIndex((call) => call.procedure === procedure);
      await eventually(`procedure ${procedure} at ${address}`, () => index() >= 0);
      return calls.splice(index(), 1)[0];
    },
  };
  async function answer(message, from) {
    const d = new Decoder(message);
    const [xid, , , program, , procedure] = Array.from({ length: 6 }, d.word);
    for (let auth = 0; auth < 2; auth++) (d.word(), d.opaque());
    const reply = (...values) => xdr(xid, 1, 0, 0, 0, 0, values);
    if (program === PORTMAP) return reply(d.word() === NLM ? LOCKD_PORT : 0);
    const call = { procedure, from, ...({ 5: grant, 10: grant, 11: testResult }[procedure] ?? result)(d) };
    calls.push(call);
    const status = procedure === 5 && (await host.onGrant(call));
    return status && reply(opaque(call.cookie), STATUS.indexOf(status));
  }
  for (const port of [111, LOCKD_PORT]) {
    const socket = await boundSocket(t, address, port);
    socket.on('message', async (message, from) => {
      const reply = await answer(message, `udp ${from.address}:${from.port}`);
      if (reply) socket.send(reply, from.port, from.address);
    });
    const server = createServer((stream) => {
      stream.on('error', () => {});
      stream.on('data', async (bytes) => {
        const reply = await answer(bytes.subarray(4), `tcp ${stream.remoteAddress}`);
        if (reply) stream.write(record(reply));
      });
    });
    await once(server.listen(port, address), 'listening');
    cleanup(t, () => server.close());
  }
  return host;
}
