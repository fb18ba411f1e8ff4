import assert from 'node:assert/strict';
import { statSync } from 'node:fs';
import { join } from 'node:path';

/** Linux asks again after 30 s, so a waiter that woke well before that was called back. */
const CALLED_BACK_MS = 15_000;

/** Keeps step with guests through their folder, whose times are the host's. */
export function watching(t, raw, folder, guest) {
  const timeOf = (name) => statSync(join(folder, name)).mtimeMs;
  return {
    blocked: () =>
      guest.until('a wait', async () => [...(await raw.all('file_lock:')).values()].join().includes('"route"')),
    async woke(what, released, woke) {
      await guest.await(woke);
      const tookMs = timeOf(woke) - timeOf(released);
      t.diagnostic(`${what} woke after ${Math.round(tookMs)} ms`);
      assert(tookMs >= 0 && tookMs < CALLED_BACK_MS, `${what} woke after ${tookMs} ms`);
    },
  };
}
