import type { Key } from '../../etcd/etcd.js';
import { ExtentMap } from '../../storage/extent-map.js';
import { chunkOf, decodeExtent } from '../records.js';
import type { Change, Index } from './range-cache.js';

/** A file's `extent:` keys, as a map. */
export class ExtentIndex implements Index {
  private readonly extents = new ExtentMap();
  private damage: Map<Key, unknown> | undefined;

  constructor(private readonly deviceBytes: number) {}

  get size(): number {
    return this.extents.size;
  }

  /** Fails while any extent is damaged: its bytes would otherwise read as a hole. */
  get map(): ExtentMap {
    for (const error of this.damage?.values() ?? []) throw error;
    return this.extents;
  }

  apply(changes: readonly Change[]): void {
    // The old extents go first, or those that take their place would seem to overlap them.
    for (const { key } of changes) {
      this.extents.delete(chunkOf(key));
      this.damage?.delete(key);
    }
    for (const { key, current } of changes) {
      try {
        if (current) this.extents.add(decodeExtent(current, this.deviceBytes));
      } catch (error) {
        (this.damage ??= new Map()).set(key, error);
      }
    }
  }
}
