import assert from 'node:assert/strict';
import { repository, run } from './system.js';

export const ETCFSCTL = repository('bin/etcfsctl');

/** Runs the real `etcfsctl` against an etcd. */
export function ctlFor(t, { endpoints }) {
  const ctl = {
    run: (...args) => run(t, ETCFSCTL, ['--etcd-endpoints', endpoints.join(), ...args]),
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
