import { BLOCK_BYTES, blockFloor } from './blocks.js';
import type { Device } from './device.js';

/** The label takes the device's first block, which is never allocated. */
export const LABEL_BLOCKS = 1;

const LABEL = /^EtcFS-NFS\nuuid ([0-9a-f-]{36})\n\0/;

const EDGE_BYTES = 1 << 20;
const SAMPLES = 1024;

export async function writeLabel(device: Device, uuid: string): Promise<void> {
  await device.write(0, Buffer.from(`EtcFS-NFS\nuuid ${uuid}\n`));
  await device.flush();
}

/** The UUID of the filesystem that the device belongs to, if any. */
export async function readLabel(device: Device): Promise<string | undefined> {
  if (device.sizeBytes < BLOCK_BYTES) return undefined;
  const block = Buffer.alloc(BLOCK_BYTES);
  await device.read(0, block);
  return LABEL.exec(block.toString('latin1'))?.[1];
}

/**
 * Whether the device shows only zeros. Reading a whole disk takes hours, so this reads both ends, where partition
 * tables, filesystems and RAID keep their signatures, and blocks spread evenly between.
 */
export async function looksBlank(device: Device): Promise<boolean> {
  const edgeBytes = Math.min(EDGE_BYTES, device.sizeBytes);
  const isZero = async (offsetBytes: number, length: number): Promise<boolean> => {
    const bytes = Buffer.alloc(length);
    await device.read(offsetBytes, bytes);
    return bytes.equals(Buffer.alloc(length));
  };
  if (edgeBytes === 0) return true;
  if (!(await isZero(0, edgeBytes)) || !(await isZero(device.sizeBytes - edgeBytes, edgeBytes))) return false;
  for (let sample = 0; sample < SAMPLES; sample++) {
    if (!(await isZero(blockFloor(Math.floor((device.sizeBytes / SAMPLES) * sample)), BLOCK_BYTES))) return false;
  }
  return true;
}
