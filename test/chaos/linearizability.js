/**
 * Looks for an order of the calls in which each takes effect between its `startMs` and `endMs`, and gets the reply
 * that it got. Returns the first call that no such order can explain, if there is one.
 *
 * `step(state, call)` gives the next state, or nothing if the call cannot have had its reply in that one. States are
 * strings. The search carries every possible world forward, and lets a call take effect only when one must end.
 */
export function findUnexplained(calls, initial, step) {
  const events = calls
    .flatMap((call, index) => [
      { atMs: call.startMs, index, ends: false },
      { atMs: call.endMs, index, ends: true },
    ])
    .sort((a, b) => a.atMs - b.atMs || a.ends - b.ends);
  const open = new Set();
  let worlds = [{ state: initial, done: [] }];
  for (const { index, ends } of events) {
    open.add(index);
    if (!ends) continue;
    worlds = worldsAfter(index, worlds, open, (state, other) => step(state, calls[other]));
    if (worlds.length === 0) return calls[index];
    open.delete(index);
  }
}

/** A world is a state, and those of the open calls that have taken effect in it. */
function worldsAfter(ending, worlds, open, step) {
  const keyOf = ({ state, done }) => `${done} ${state}`;
  const [seen, after] = [new Map(worlds.map((world) => [keyOf(world), world])), []];
  for (const { state, done } of seen.values()) {
    if (done.includes(ending)) {
      after.push({ state, done: done.filter((index) => index !== ending) });
      continue;
    }
    for (const index of [...open].filter((index) => !done.includes(index))) {
      const world = { state: step(state, index), done: [...done, index].sort() };
      if (world.state !== undefined) seen.set(keyOf(world), world);
    }
  }
  return after;
}
