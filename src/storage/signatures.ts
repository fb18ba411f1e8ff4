import { BLOCK_BYTES, blockCeil } from './blocks.js';
import type { Blocks } from './device.js';

const EDGE_BYTES = 1 << 20;
const SAMPLES = 1024;

/** Takes away what another user of the disk left at its ends, or the host might one day assemble or repair that. */
export async function wipeSignatures(device: Blocks): Promise<void> {
  const zeros = Buffer.alloc(Math.min(EDGE_BYTES, device.sizeBytes));
  for (const offsetBytes of [0, device.sizeBytes - zeros.length]) await device.write(offsetBytes, zeros);
}

/**
 * Whether the device shows only zeros. Reading a whole disk takes hours, so unless `wholly` this reads both ends,
 * where partition tables, filesystems and RAID keep their signatures, and blocks spread evenly between.
 */
export async function looksBlank(device: Blocks, wholly: boolean): Promise<boolean> {
  const { sizeBytes } = device;
  const [found, zeros] = [Buffer.alloc(EDGE_BYTES), Buffer.alloc(EDGE_BYTES)];
  const isZero = async (offsetBytes: number, mostBytes: number): Promise<boolean> => {
    const length = Math.min(mostBytes, sizeBytes - offsetBytes);
    await device.read(offsetBytes, found.subarray(0, length));
    return found.compare(zeros, 0, length, 0, length) === 0;
  };
  if (!(await isZero(0, EDGE_BYTES)) || !(await isZero(Math.max(0, sizeBytes - EDGE_BYTES), EDGE_BYTES))) return false;
  const stepBytes = wholly ? EDGE_BYTES : blockCeil(Math.ceil(sizeBytes / SAMPLES));
  for (let offsetBytes = 0; offsetBytes < sizeBytes; offsetBytes += stepBytes) {
    if (!(await isZero(offsetBytes, wholly ? EDGE_BYTES : BLOCK_BYTES))) return false;
  }
  return true;
}
