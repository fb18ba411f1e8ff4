import { execFile } from 'node:child_process';
import type { Runtime } from '../runtime/runtime.js';

/** A log line that says the node is ready. */
export const SERVING = 'serving';

/** Tells the service manager, if there is one, that this process now serves. */
export function announceReady({ log }: Runtime): void {
  if (!process.env.NOTIFY_SOCKET) return;
  // Node cannot write to a Unix datagram socket.
  execFile('systemd-notify', ['--ready'], (error) => {
    if (error) log.error({ cause: error.message }, 'could not tell systemd that this process is ready');
  });
}
