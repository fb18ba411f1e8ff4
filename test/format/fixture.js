// The text form of a stored filesystem, and of what a client sees in it. Each file has one JSON value to a line.
import { readFileSync } from 'node:fs';
import { attrOf, ok } from '../support/nfs.js';

export const BLOCK_BYTES = 4096;
export const EXPORTS = ['/', '/home/ann'];
export const EXPORT_LINES = EXPORTS.map((path) => `${path} 127.0.0.1(rw,no_root_squash,insecure)`);
const WINDOW_BYTES = 64 << 10;

export const fixturePath = (version, name) => new URL(`${version}/${name}.jsonl`, import.meta.url);

export function readFixture(version, name) {
  const lines = readFileSync(fixturePath(version, name), 'utf8').trim().split('\n');
  return lines.map((line) => JSON.parse(line));
}

/** Bytes as `[character, count]` pairs. */
export const toRuns = (bytes) => (bytes.toString('latin1').match(/(.)\1*/gs) ?? []).map((run) => [run[0], run.length]);
export const fromRuns = (runs) => Buffer.concat(runs.map(([byte, count]) => Buffer.alloc(count, byte, 'latin1')));

const asStored = (value) =>
  JSON.parse(JSON.stringify(value, (_, field) => (typeof field === 'bigint' ? `${field}` : field)));

/** The whole of a small file, or the start, middle and end of a large one. */
async function contents(nfs, handle, size) {
  const offsets = size <= WINDOW_BYTES ? [0] : [0, Math.floor(size / 2), size - WINDOW_BYTES];
  const replies = await Promise.all(offsets.map((offset) => ok(nfs.read(handle, offset, WINDOW_BYTES))));
  return Object.fromEntries(replies.map(({ data }, index) => [offsets[index], toRuns(data)]));
}

/** All that a client can learn through one handle, which is in hex. Entries are `[cookie, name, inode]`. */
export async function look(nfs, hex) {
  const handle = Buffer.from(hex, 'hex');
  const attr = await attrOf(nfs.getattr(handle));
  const seen = { attr };
  if (attr.type === 'file') seen.contents = await contents(nfs, handle, attr.size);
  if (attr.type === 'symlink') seen.target = (await ok(nfs.readlink(handle))).target;
  if (attr.type === 'directory') {
    const { entries, verifier } = await ok(nfs.readdir(handle));
    seen.entries = entries.map(({ cookie, name, ino }) => [cookie, name, ino]);
    seen.cookieVerifier = verifier;
  }
  return asStored(seen);
}
