import { hash, timingSafeEqual } from 'node:crypto';
import { FsError } from '../meta/fs-error.js';
import type { Ino, Name } from '../meta/keys.js';
import { readUint64, writeInt64 } from '../meta/records.js';
import { pathText } from './exports.js';
import { NfsError, Status } from './status.js';

const VERSION = 1;
const EXPORT_AT = 1;
const INO_AT = 8;
const MAC_AT = 16;
export const HANDLE_BYTES = 32;

export function handlePrefix(exportPath: readonly Name[]): Buffer {
  const digest = hash('sha256', Buffer.from(pathText(exportPath), 'latin1'), 'buffer');
  return Buffer.concat([Buffer.of(VERSION), digest.subarray(0, INO_AT - EXPORT_AT)]);
}

/**
 * File handles: a version byte, seven bytes of the hash of the export's path, the inode number, and a MAC. They
 * depend on nothing but the filesystem's secret, so they are good on every node, for ever.
 */
export class Handles {
  /** The secret, then the handle up to its MAC. The length is fixed, so a plain hash of it is a sound MAC. */
  private readonly signed: Buffer;

  constructor(secret: string) {
    this.signed = Buffer.concat([Buffer.from(secret, 'hex'), Buffer.alloc(MAC_AT)]);
  }

  issue(prefix: Buffer, ino: Ino): Buffer {
    const handle = Buffer.allocUnsafe(HANDLE_BYTES);
    handle.set(prefix);
    writeInt64(handle, ino, INO_AT);
    handle.set(this.mac(handle), MAC_AT);
    return handle;
  }

  /** The prefix has its bytes one to a character. */
  open(handle: Buffer): { prefix: string; ino: Ino } {
    if (handle.length !== HANDLE_BYTES || handle[0] !== VERSION) throw new NfsError(Status.badHandle);
    // It is forged, or of another filesystem.
    if (!timingSafeEqual(this.mac(handle), handle.subarray(MAC_AT))) throw new FsError('ESTALE');
    return { prefix: handle.toString('latin1', 0, INO_AT), ino: readUint64(handle, INO_AT) as Ino };
  }

  private mac(handle: Buffer): Buffer {
    handle.copy(this.signed, this.signed.length - MAC_AT, 0, MAC_AT);
    return Buffer.from(hash('sha256', this.signed, 'binary').slice(0, HANDLE_BYTES - MAC_AT), 'latin1');
  }
}
