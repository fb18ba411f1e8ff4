import assert from 'node:assert/strict';
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { cleanup, repository } from './system.js';

export const ETCFSCTL = repository('bin/etcfsctl');

const idleThreads = [];

async function inThread(busy, args) {
  const thread = idleThreads.pop() ?? new Worker(new URL('etcfsctl-thread.js', import.meta.url));
  busy.add(thread);
  thread.ref();
  thread.postMessage(args);
  const [result] = await once(thread, 'message');
  thread.unref();
  busy.delete(thread);
  idleThreads.push(thread);
  return result;
}

/** Runs the real `etcfsctl` against an etcd. For signals and terminals, launch `ETCFSCTL` instead. */
export function ctlFor(t, { endpoints }) {
  const busy = new Set();
  cleanup(t, () => Promise.all([...busy].map((thread) => thread.terminate())));
  const ctl = {
    run: (...args) => inThread(busy, ['--etcd-endpoints', endpoints.join(), ...args]),
    async text(...args) {
      const { status, stdout, stderr } = await ctl.run(...args);
      assert.deepEqual([status, stderr], [0, ''], stdout + stderr);
      return stdout;
    },
    json: async (...args) => JSON.parse(await ctl.text('--json', ...args)),
    /** The one line with which it refuses. */
    async refusal(...args) {
      const { status, stdout, stderr } = await ctl.run(...args);
      assert.deepEqual([status, stdout], [1, ''], stderr);
      return (/^etcfsctl: (.*)\n$/.exec(stderr) ?? assert.fail(stderr))[1];
    },
  };
  return ctl;
}
