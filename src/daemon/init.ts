import { randomUUID } from 'node:crypto';
import type { Stats } from 'node:fs';
import { stat } from 'node:fs/promises';
import { dirname, resolve } from 'node:path';
import type { EtcdAccess } from '../etcd/member.js';
import type { Etcd, Write } from '../etcd/etcd.js';
import { absent, nothingUnder, put, remove, txn, unchanged } from '../etcd/requests.js';
import { connectForInit } from '../gateway/nbd-route.js';
import { FORMAT_VERSION, SECRET_BYTES, type Format } from '../meta/format.js';
import { FIRST_FREE_INO } from '../meta/inode-numbers.js';
import { encodeInode, FileType } from '../meta/inode.js';
import * as keys from '../meta/keys.js';
import { newInode } from '../meta/plans/create.js';
import { EMPTY, encodeJson, encodeUint64 } from '../meta/records.js';
import { Timestamps } from '../meta/timestamp.js';
import { messageOf, Refusal } from '../runtime/refusal.js';
import type { Runtime } from '../runtime/runtime.js';
import { blockFloor } from '../storage/blocks.js';
import type { Blocks } from '../storage/device.js';
import { makeSparseFile, withDevice } from '../storage/file-device.js';
import { looksBlank, readLabel, wipeSignatures, writeLabel } from '../storage/label.js';
import { withEtcd } from './connect.js';
import { refusingNbd, type DeviceAccess } from './device-access.js';

const LEAST_BYTES = 1 << 20;
const CLAIM_SECONDS = 60;

export interface InitOptions extends DeviceAccess {
  readonly access: EtcdAccess;
  /** Needed for a file that does not exist. Otherwise the default is all of the device. */
  readonly sizeBytes: number | undefined;
  readonly arenaBytes: number;
  /** Use a device that is not blank. It never overrides a filesystem in etcd. */
  readonly force: boolean;
}

export function init(runtime: Runtime, options: InitOptions): Promise<Format> {
  return withEtcd(options.access, async (etcd, existing) => {
    if (existing) throw new Refusal(`etcd already holds filesystem ${existing.uuid}`);
    const { devicePath: name, nbdTarget: nbd } = options;
    const format = (device: Blocks): Promise<Format> => {
      const deviceBytes = blockFloor(options.sizeBytes ?? device.sizeBytes);
      const has = `device ${name} has ${device.sizeBytes} bytes`;
      if (deviceBytes > device.sizeBytes) throw new Refusal(`${has}, which is less than --size`);
      if (deviceBytes < LEAST_BYTES) throw new Refusal(`${has}; give a --size of at least 1M`);
      return makeFilesystem(runtime, etcd, device, { deviceBytes, arenaBytes: options.arenaBytes }, options.force);
    };
    if (!nbd) return prepareFile(options).then(() => withDevice(name, format, true));
    const device = await connectForInit(runtime, nbd).catch(refusingNbd(name));
    return (options.force ? Promise.resolve() : requireBlank(device, name))
      .then(() => format(device))
      .catch(refusingNbd(name))
      .finally(() => device.close());
  });
}

async function requireBlank(device: Blocks, name: string, file?: Stats): Promise<void> {
  const label = await readLabel(device);
  const hasPartialBlock = file && file.size > device.sizeBytes;
  if (!label && !hasPartialBlock && (await looksBlank(device, (file?.blocks ?? 0) > 0))) return;
  throw new Refusal(`device ${name} holds ${label ? `filesystem ${label}` : 'data'}; --force overwrites it`);
}

/** Nothing is changed, not even a file's length, until the device is known to be blank. */
async function prepareFile({ devicePath, sizeBytes, force }: InitOptions): Promise<void> {
  const stats = await stat(devicePath).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== 'ENOENT') throw new Refusal(`cannot use device ${devicePath}: ${messageOf(error)}`);
  });
  if (!stats && sizeBytes === undefined)
    throw new Refusal(`${devicePath} does not exist; give --size to make a sparse file`);
  // A file there would live in memory.
  if (!stats && /^\/dev(\/|$)/.test(dirname(resolve(devicePath))))
    throw new Refusal(`there is no device ${devicePath}`);
  if (stats && !force)
    await withDevice(devicePath, (device) => requireBlank(device, devicePath, stats.isFile() ? stats : undefined));
  if (sizeBytes !== undefined && (!stats || stats.isFile())) await makeSparseFile(devicePath, sizeBytes);
}

/** The label goes first, so that etcd never names a device without one. The claim keeps a second `init` off it. */
export async function makeFilesystem(
  runtime: Runtime,
  etcd: Etcd,
  device: Blocks,
  sizes: Pick<Format, 'deviceBytes' | 'arenaBytes'>,
  wipe = false,
): Promise<Format> {
  const secret = runtime.random.bytes(SECRET_BYTES).toString('hex');
  const format: Format = { version: FORMAT_VERSION, uuid: randomUUID(), ...sizes, secret };
  const lease = await etcd.grantLease(CLAIM_SECONDS);
  try {
    const isEmpty = [
      absent(keys.FORMAT),
      absent(keys.INIT_CLAIM),
      absent(keys.inode(keys.ROOT_INO)),
      nothingUnder(keys.EXTENTS),
    ];
    const claim = await etcd.txn(txn(isEmpty, [put(keys.INIT_CLAIM, EMPTY, lease)]));
    if (!claim.succeeded) throw new Refusal('etcd holds keys of a filesystem, or another init is running');
    if (wipe) await wipeSignatures(device);
    await writeLabel(device, format.uuid);
    const made = await etcd.txn(txn([unchanged(keys.INIT_CLAIM, claim.revision)], firstKeys(runtime, format)));
    if (!made.succeeded) throw new Refusal('labelling the device took too long; run init again with --force');
    return format;
  } finally {
    await etcd.revokeLease(lease);
  }
}

function firstKeys({ clock }: Runtime, format: Format): Write[] {
  const root = newInode(
    { ino: keys.ROOT_INO, mode: FileType.directory | 0o755, uid: 0, gid: 0 },
    new Timestamps(clock, 0).next(),
  );
  return [
    remove(keys.INIT_CLAIM),
    put(keys.FORMAT, encodeJson(format)),
    put(keys.inode(keys.ROOT_INO), encodeInode(root)),
    put(keys.INODE_COUNTER, encodeUint64(FIRST_FREE_INO)),
    put(keys.ARENA_COUNTER, encodeUint64(0)),
    put(keys.HEAD, EMPTY),
  ];
}
