// An NFSv3 client for benchmarks, which share their cores with the server. It decodes only what they check.
import assert from 'node:assert/strict';
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:net';
import { callMessage, NFS, ROOT, xdr } from './nfs.js';
import { record } from './tcp.js';

export const Procedure = { getattr: 1, lookup: 3, read: 6, write: 7, create: 8, remove: 12, commit: 21 };

const LAST_FRAGMENT = 0x8000_0000;
const CALL = record(callMessage({ xid: 0, program: NFS, procedure: 0, user: ROOT }));
const XID_AT = 4;
const PROCEDURE_AT = 24;
/** What follows the XID in a reply that was accepted and whose status is OK. */
const SUCCESS = xdr(1, 0, 0, 0, 0, 0);
/** GUARDED, with a mode and nothing else. */
const NEW_FILE = [1, 1, 0o644, 0, 0, 0, 0, 0];
const FILE_SYNC = 2;
const FATTR_BYTES = 84;
const INO_IN_FATTR = 52;

const padded = (bytes) => (bytes + 3) & ~3;
export const halves = (offset) => [Math.floor(offset / 2 ** 32), offset >>> 0];

/** One record. A number is 32 bits, and a buffer or string is an opaque. */
export function encodeCall(xid, procedure, fields) {
  let size = CALL.length;
  for (const field of fields) size += 4 + padded(field.length ?? 0);
  const bytes = Buffer.allocUnsafe(size);
  bytes.set(CALL);
  bytes.writeUInt32BE(LAST_FRAGMENT + size - 4);
  bytes.writeUInt32BE(xid, XID_AT);
  bytes.writeUInt32BE(procedure, PROCEDURE_AT);
  let at = CALL.length;
  for (const field of fields) {
    at = bytes.writeUInt32BE(field.length ?? field, at);
    if (typeof field === 'number') continue;
    at += typeof field === 'string' ? bytes.write(field, at, 'latin1') : field.copy(bytes, at);
    while (at & 3) bytes[at++] = 0;
  }
  return bytes;
}

const nothing = () => {};
const inoAt = (body, fattrAt) => body.readUIntBE(fattrAt + INO_IN_FATTR + 2, 6);

/** A handle and the attributes after it. */
function fileAt(body, at) {
  const end = at + 4 + body.readUInt32BE(at);
  const attrAt = padded(end);
  assert(body.readUInt32BE(attrAt) === 1, 'the reply has no attributes');
  return { handle: body.subarray(at + 4, end), ino: inoAt(body, attrAt + 4) };
}

const [decodeGetattr, decodeLookup, decodeCreate] = [
  (body) => inoAt(body, 0),
  (body) => fileAt(body, 0),
  (body) => fileAt(body, 4),
];

/** One connection, as root. A call fails unless its status is OK, and so does one that shows a new write verifier. */
export class LeanNfs {
  #socket;
  #waiting = new Map();
  #unsent = [];
  #received = Buffer.alloc(0);
  #xid = randomInt(2 ** 31);
  #verifier;

  static async open(port, options = {}) {
    const socket = connect({ host: '127.0.0.1', port, noDelay: true, ...options });
    await once(socket, 'connect');
    return new LeanNfs(socket);
  }

  constructor(socket) {
    this.#socket = socket;
    socket.on('error', nothing);
    socket.on('data', (chunk) => this.#receive(chunk));
    socket.on('close', () => this.#waiting.forEach(({ reject }) => reject(new Error('the connection closed'))));
  }

  /** Resolves to the inode number. */
  getattr(handle) {
    return this.#call(Procedure.getattr, [handle], decodeGetattr);
  }
  /** Resolves to `{ handle, ino }`, as `create` does. */
  lookup(directory, name) {
    return this.#call(Procedure.lookup, [directory, name], decodeLookup);
  }
  create(directory, name) {
    return this.#call(Procedure.create, [directory, name, ...NEW_FILE], decodeCreate);
  }
  remove(directory, name) {
    return this.#call(Procedure.remove, [directory, name], nothing);
  }
  read(handle, offset, count) {
    return this.#call(Procedure.read, [handle, ...halves(offset), count], (body) => {
      const lengthAt = 4 + body.readUInt32BE() * FATTR_BYTES + 8;
      assert.equal(body.readUInt32BE(lengthAt), count);
      return body.subarray(lengthAt + 4, lengthAt + 4 + count);
    });
  }
  /** `data` is copied at once, so the caller may change it. */
  write(handle, offset, data, { stable = true } = {}) {
    const fields = [handle, ...halves(offset), data.length, stable ? FILE_SYNC : 0, data];
    return this.#call(Procedure.write, fields, (body) => {
      assert.equal(body.readUInt32BE(body.length - 16), data.length);
      if (stable) assert.equal(body.readUInt32BE(body.length - 12), FILE_SYNC);
      this.#checkVerifier(body);
    });
  }
  commit(handle) {
    return this.#call(Procedure.commit, [handle, 0, 0, 0], (body) => this.#checkVerifier(body));
  }

  #checkVerifier(body) {
    const verifier = body.readBigUInt64BE(body.length - 8);
    assert(verifier === (this.#verifier ??= verifier), 'the write verifier changed');
  }

  #call(procedure, fields, decode) {
    return new Promise((resolve, reject) => {
      if (this.#socket.destroyed) throw new Error('the connection closed');
      this.#waiting.set(++this.#xid, { procedure, decode, resolve, reject });
      if (this.#unsent.push(encodeCall(this.#xid, procedure, fields)) === 1) process.nextTick(this.#send);
    });
  }

  #send = () => {
    const calls = this.#unsent.splice(0);
    this.#socket.write(calls.length === 1 ? calls[0] : Buffer.concat(calls));
  };

  #receive(chunk) {
    const bytes = this.#received.length > 0 ? Buffer.concat([this.#received, chunk]) : chunk;
    let at = 0;
    while (at + 4 <= bytes.length) {
      const end = at + 4 + bytes.readUInt32BE(at) - LAST_FRAGMENT;
      if (end > bytes.length) break;
      this.#settle(bytes, at + XID_AT, end);
      at = end;
    }
    this.#received = bytes.subarray(at);
  }

  #settle(bytes, at, end) {
    const xid = bytes.readUInt32BE(at);
    const { procedure, decode, resolve, reject } = this.#waiting.get(xid);
    this.#waiting.delete(xid);
    const bodyAt = at + 4 + SUCCESS.length;
    try {
      if (SUCCESS.compare(bytes, at + 4, Math.min(bodyAt, end)) !== 0)
        throw new Error(`procedure ${procedure} failed: ${bytes.toString('hex', at + 4, Math.min(bodyAt, end))}`);
      resolve(decode(bytes.subarray(bodyAt, end)));
    } catch (error) {
      reject(error);
    }
  }
}
