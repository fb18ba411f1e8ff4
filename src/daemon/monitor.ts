import { NO_METER, type Meter } from '../runtime/meter.js';
import type { Runtime } from '../runtime/runtime.js';
import { announceReady } from './readiness.js';
import type { Service } from './service.js';

/** Tells the world outside how a node is doing. */
export interface Monitor extends Service {
  readonly meter: Meter;
  listen(runtime: Runtime): Promise<void>;
}

const ignore = (): void => undefined;
const done = (): Promise<void> => Promise.resolve();

/** For a node without metrics, which tells only its service manager. */
export const BARE_MONITOR: Monitor = {
  meter: NO_METER,
  listen: done,
  serve: ({ lifetime }) => announceReady(lifetime),
  drain: done,
  hangUp: ignore,
  close: ignore,
};
