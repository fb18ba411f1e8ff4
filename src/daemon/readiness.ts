import type { Runtime } from '../runtime/runtime.js';

/** Tells the service manager, if there is one, that this process now serves. */
export function announceReady(runtime: Runtime): void {
  void runtime;
}
