import assert from 'node:assert/strict';
import { constants, readdirSync, readFileSync, readlinkSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { Disk } from '#etcfs/storage/disk.js';
import { FileDevice, makeSparseFile } from '#etcfs/storage/file-device.js';
import { testRuntime } from '../support/in-process.js';
import { seeded } from '../support/seeded.js';
import { cleanup, scratch } from '../support/system.js';

const failure = (code) => Promise.reject(Object.assign(new Error(code), { code }));

async function openDevice(t) {
  const path = join(scratch(t), 'disk');
  await makeSparseFile(path, 64 << 20);
  const device = await FileDevice.open(path);
  cleanup(t, () => device.close());
  return { path, device };
}

test('a file device is sparse, and opened with O_DIRECT', async (t) => {
  const { path, device } = await openDevice(t);
  assert.deepEqual([device.sizeBytes, statSync(path).blocks], [64 << 20, 0]);
  const fd = readdirSync('/proc/self/fd').find(
    (fd) => statSync(`/proc/self/fd/${fd}`, { throwIfNoEntry: false }) && readlinkSync(`/proc/self/fd/${fd}`) === path,
  );
  const flags = parseInt(/flags:\s+(\d+)/.exec(readFileSync(`/proc/self/fdinfo/${fd}`, 'latin1'))[1], 8);
  assert.equal(flags & constants.O_DIRECT, constants.O_DIRECT);
});

test('more transfers than the pool has buffers all complete, and a reused buffer leaks nothing', async (t) => {
  const { device } = await openDevice(t);
  const data = seeded(4).bytes(1 << 20);
  const offsets = Array.from({ length: 50 }, (_, index) => index << 20);
  await Promise.all(offsets.map((offset) => device.write(offset, data)));
  await device.write(60 << 20, Buffer.alloc(100_000, 1));
  const targets = offsets.map(() => Buffer.alloc((1 << 20) - 7));
  await Promise.all(offsets.map((offset, index) => device.read(offset + 7, targets[index])));
  assert(targets.every((target) => target.equals(data.subarray(7))));
  const tail = Buffer.alloc(2400, 9);
  await device.read((60 << 20) + 100_000, tail);
  assert.deepEqual(tail, Buffer.alloc(2400));
});

/** Its clock runs a second for each wait. */
function hurried(t) {
  let nowMs = 0;
  const after = (_, callback) => ((nowMs += 1000), setImmediate(callback), () => {});
  return { ...testRuntime(t), clock: { monotonicMs: () => nowMs, after, soon: setImmediate } };
}

test('while the whole device fails a transfer waits, and its cache counts as lost', async (t) => {
  let [failures, losses] = [200, 0];
  const transfer = async () => failures-- > 0 && failure('EIO');
  await new Disk(hurried(t), { read: transfer }, () => losses++).read(4096, Buffer.of(1));
  assert.deepEqual([failures, losses], [-1, 100]);
});

test('a write waits for a device that can only be read', async (t) => {
  let failures = 100;
  await new Disk(
    hurried(t),
    { read: async () => {}, write: async () => failures-- > 0 && failure('EIO') },
    () => {},
  ).write(4096, Buffer.of(1));
  assert.equal(failures, -1);
});

test('a block that fails for 30 s while the label reads is bad, and a full volume is full', async (t) => {
  const runtime = hurried(t);
  const device = { read: async (offset) => offset > 0 && failure('EIO'), write: () => failure('ENOSPC') };
  const disk = new Disk(runtime, device, () => {});
  await assert.rejects(disk.read(4096, Buffer.of(0)), { full: false });
  await assert.rejects(disk.write(4096, Buffer.of(0)), { full: true });
  assert.equal(runtime.clock.monotonicMs(), 30_000);
});

test('a device that fails once and is back for the probe has still lost its cache', async (t) => {
  let [failures, losses] = [1, 0];
  const device = { read: async () => {}, write: async () => failures-- > 0 && failure('EIO') };
  await new Disk(hurried(t), device, () => losses++).write(4096, Buffer.of(1));
  assert.equal(losses, 1);
});

test('small writes that follow each other go as one, each padded to its block, and fail together', async (t) => {
  const writes = [];
  const disk = new Disk(testRuntime(t), { write: async (...write) => void writes.push(write) }, () => {});
  const [a, b, c] = [Buffer.alloc(4096, 'a'), Buffer.from('b'), Buffer.alloc(4096, 'c')];
  await Promise.all([disk.write(4096, a), disk.write(8192, b), disk.write(40_960, a), disk.write(12_288, c)]);
  await disk.write(16_384, a);
  assert.deepEqual(writes, [
    [4096, Buffer.concat([a, b, Buffer.alloc(4095), c])],
    [40_960, a],
    [16_384, a],
  ]);
  const full = new Disk(testRuntime(t), { write: () => failure('ENOSPC') }, () => {});
  await Promise.all([4096, 8192].map((offset) => assert.rejects(full.write(offset, a), { full: true })));
});
