export const BLOCK_BYTES = 4096;

/** Consecutive blocks of the device. */
export interface BlockRun {
  readonly first: number;
  readonly count: number;
}

export const blockFloor = (bytes: number): number => bytes - (bytes % BLOCK_BYTES);
export const blockCeil = (bytes: number): number => blockFloor(bytes + BLOCK_BYTES - 1);

/** The blocks that hold any of these bytes of the device. */
export function blocksOf({ diskOffset, length }: { readonly diskOffset: number; readonly length: number }): BlockRun {
  const first = Math.floor(diskOffset / BLOCK_BYTES);
  return { first, count: Math.ceil((diskOffset + length) / BLOCK_BYTES) - first };
}
