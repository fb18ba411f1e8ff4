import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';

const HEAP_MIB = 192;
const RESIDENT_MIB = 640;

/** What to put before a command of Node.js, so that it dies if its heap outgrows the cap. */
export const CAPPED = ['env', `NODE_OPTIONS=--max-old-space-size=${HEAP_MIB}`];

/** The node is still in its first run, and its memory, buffers included, has never been above the cap. */
export function assertUnharmed(node) {
  assert.deepEqual(
    [node.process.status, node.logs('serving').length],
    [undefined, 1],
    node.process.stderr.slice(-2000),
  );
  const peakMib = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${node.process.pid}/status`, 'latin1'))[1] / 1024;
  assert(peakMib < RESIDENT_MIB, `the node has had ${peakMib} MiB resident`);
}
