import assert from 'node:assert/strict';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { eventually, launch, repository, requireTool, run, scratch } from '../support/system.js';

/** This side of the guests' bridge, in the namespace that test/kernel/run has made. */
export const HOST = '192.0.2.1';
const LIMIT_MS = 900_000;

export async function shell(t, script) {
  const { status, stdout, stderr } = await run(t, 'bash', ['-euo', 'pipefail', '-c', script]);
  assert.equal(status, 0, stderr);
  return stdout.trim();
}

/** A folder that the guest sees as /host. It holds a source tree as `tree.tar`, and its checksums as `sums`. */
export async function folderWithTree(t) {
  const folder = scratch(t);
  const [tree, parts] = process.env.SOURCE_TREE
    ? [process.env.SOURCE_TREE, '.']
    : [repository(''), 'bin docs src package-lock.json'];
  await shell(
    t,
    `cd '${tree}'; tar -cf '${folder}/tree.tar' ${parts}; find ${parts} -type f -print0 | xargs -0 sha256sum >'${folder}/sums'`,
  );
  return folder;
}

/** Boots Linux and runs `script` there. It may call `tell NAME` and `await NAME` to keep step with the test. */
export function bootGuest(t, folder, script) {
  requireTool('qemu-system-x86_64', "Debian's qemu-system-x86");
  const prelude =
    'set -euo pipefail\ntrap \'echo "failed: $BASH_COMMAND"\' ERR\ntell() { : >"/host/$1"; }\nawait() { until [ -e "/host/$1" ]; do sleep 0.2; done; }\n';
  writeFileSync(join(folder, 'script'), prelude + script);
  const guest = launch(t, repository('test/tools/linux-guest'), ['script'], { cwd: folder });
  async function until(what, probe) {
    await eventually(what, async () => guest.status !== undefined || probe(), LIMIT_MS);
    assert(await probe(), guest.stdout + guest.stderr);
  }
  return {
    until,
    tell: (name) => writeFileSync(join(folder, name), ''),
    await: (name) => until(`the guest to say ${name}`, () => existsSync(join(folder, name))),
    async finished() {
      assert.equal(await guest.exited, 0, guest.stdout + guest.stderr);
      return guest.stdout;
    },
  };
}
