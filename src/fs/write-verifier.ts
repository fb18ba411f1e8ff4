import type { Runtime } from '../runtime/runtime.js';

/** Tells clients whether their unstable writes are still held. They send them again when it differs. */
export class WriteVerifier {
  /** Random, so that no two nodes or runs share one. A change gives a new object. */
  current: Buffer;

  constructor(private readonly runtime: Runtime) {
    this.current = runtime.random.bytes(8);
  }

  /** Must come before any unstable data is dropped. */
  change(): void {
    this.current = this.runtime.random.bytes(8);
    this.runtime.meter.count('unstableDataDropped');
  }
}
