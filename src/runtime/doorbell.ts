import type { Runtime } from './runtime.js';

/** Wakes the one loop that waits at it. A ring while it is busy is kept for its next wait. */
export class Doorbell {
  private rung = false;
  private wake: (() => void) | undefined;

  constructor(private readonly runtime: Runtime) {}

  readonly ring = (): void => {
    this.rung = true;
    this.wake?.();
  };

  /** Returns at the next ring, or after `timeoutMs`. */
  async wait(timeoutMs: number): Promise<void> {
    const { clock, signal } = this.runtime;
    if (!this.rung && !signal.aborted) {
      const cancel = clock.after(timeoutMs, this.ring);
      signal.addEventListener('abort', this.ring);
      await new Promise<void>((resolve) => (this.wake = resolve));
      signal.removeEventListener('abort', this.ring);
      cancel();
    }
    this.rung = false;
    this.wake = undefined;
    signal.throwIfAborted();
  }
}
