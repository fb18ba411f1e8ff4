import assert from 'node:assert/strict';
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { readdir, readFile } from 'node:fs/promises';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { after } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';

export const repository = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));

export function requireTool(name, source) {
  assert.equal(
    spawnSync('sh', ['-c', 'command -v "$0"', name]).status,
    0,
    `MISSING TOOL: this test needs ${name} (${source}); test/run installs it`,
  );
}

/** Undoes what a test set up, last first. `t` is the test's context, or anything else with an `after`. */
export function cleanup(t, undo) {
  if (!t.undoings) {
    t.undoings = [];
    t.after(async () => {
      while (t.undoings.length > 0) await t.undoings.pop()();
    });
  }
  t.undoings.push(undo);
}

/** Runs a script with the same cleanups as a test has. */
export async function withCleanup(script) {
  let undo;
  try {
    return await script({ after: (hook) => (undo = hook) });
  } finally {
    await undo?.();
  }
}

/** Under /var/tmp, since /tmp is often in memory, where O_DIRECT may fail and a flush proves nothing. */
export function scratch(t) {
  const directory = mkdtempSync(join(process.env.TMPDIR ?? '/var/tmp', 'etcfs-test-'));
  cleanup(t, () => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** A server at that address, or nothing if it is taken. */
async function listenIfFree(address) {
  try {
    const server = createServer().listen(address).unref();
    await once(server, 'listening');
    return server;
  } catch (error) {
    if (error.code !== 'EADDRINUSE') throw error;
  }
}

/**
 * A port that stays free until its server starts, and across a restart. It is below those that the kernel hands out,
 * and an abstract socket of its name keeps other tests from it for as long as this process lives.
 */
export async function freePort() {
  for (;;) {
    const port = 15_000 + Math.floor(Math.random() * 15_000);
    const claim = await listenIfFree({ path: `\0etcfs-test-port-${port}` });
    const probe = claim && (await listenIfFree({ host: '127.0.0.1', port }));
    if (!probe) continue;
    await once(probe.close(), 'close');
    return port;
  }
}

/** Polls until `probe` gives something, and returns that. The limit only ends a test that would hang. */
export async function eventually(what, probe, limitMs = 45_000) {
  for (const deadline = Date.now() + limitMs; Date.now() < deadline; await sleep(20)) {
    const value = await probe();
    if (value) return value;
  }
  assert.fail(`gave up waiting for ${what}`);
}

async function isFrozen(pid) {
  const threads = await readdir(`/proc/${pid}/task`);
  const status = (id) => readFile(`/proc/${pid}/task/${id}/status`, 'latin1').catch(() => 'it has just ended');
  return (await Promise.all(threads.map(status))).every((text) => /^State:\s+T/m.test(text));
}

/** A child process that dies with the test at the latest. */
export function launch(t, command, args, options = {}) {
  const child = spawn('setpriv', ['--pdeathsig', 'KILL', '--', command, ...args], {
    stdio: ['ignore', 'pipe', 'pipe'],
    ...options,
  });
  const running = {
    pid: child.pid,
    stdout: '',
    stderr: '',
    /** Its status, or the signal that ended it. */
    exited: once(child, 'close').then(([status, signal]) => (running.status = status ?? signal)),
    signal: (name) => child.kill(name),
    /** The other threads of a process work on until the one that takes SIGSTOP gets a core, so this waits for them all. */
    freeze: () => (child.kill('SIGSTOP'), eventually(`${command} to freeze`, () => isFrozen(child.pid))),
    stop: (name = 'SIGTERM') => (child.kill(name), running.exited),
  };
  child.stdout.on('data', (text) => (running.stdout += text));
  child.stderr.on('data', (text) => (running.stderr += text));
  cleanup(t, () => running.stop('SIGKILL'));
  return running;
}

export async function run(t, command, args, options) {
  const running = launch(t, command, args, options);
  await running.exited;
  return running;
}

/** Runs `work` for 0 up to `count`, with `width` at a time, and returns the results in order. */
export async function inParallel(count, width, work) {
  const results = [];
  let next = 0;
  const worker = async () => {
    while (next < count) {
      const index = next++;
      results[index] = await work(index);
    }
  };
  await Promise.all(Array.from({ length: width }, worker));
  return results;
}

/** A context whose cleanups run when the file's tests are all done, for what they share. */
export function wholeFile() {
  const context = { after };
  cleanup(context, () => {});
  return context;
}
