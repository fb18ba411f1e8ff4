// What etcd and the disk can do with no filesystem above them: node test/bench/limits.js      as root
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { absent, EVERY_KEY, present, put, txn } from '#etcfs/etcd/requests.js';
import { BufferPool } from '#etcfs/runtime/buffer-pool.js';
import { FileDevice, makeSparseFile } from '#etcfs/storage/file-device.js';
import { benchmark, BLOCK_BYTES, median, MIB, rateOf, timed } from '../support/bench.js';
import { startEtcd } from '../support/etcd.js';
import { etcdClient, testRuntime } from '../support/in-process.js';
import { cleanup, inParallel, scratch } from '../support/system.js';

const ROUNDS = 3;
const SECONDS = 2;
const [PIECE_BYTES, FILE_MIB] = [MIB / 2, 512];
const [RECORD, NUMBER] = [Buffer.alloc(84), Buffer.alloc(8)];

const medianOf = async (measure) => median(await inParallel(ROUNDS, 1, measure));

/** Commits of the keys that a create writes, with a watch on them. */
async function etcdLimits(t, report) {
  const etcd = etcdClient(t, await startEtcd(t));
  const lease = await etcd.grantLease(600);
  await etcd.txn(txn([], [put('inode:1', RECORD)]));
  etcd.watch({ ...EVERY_KEY, from: 1 }, () => {}, testRuntime(t).signal).catch(() => {});
  let ino = 1;
  function create() {
    const [name, inode, done] = [`dirent:1/f${++ino}`, `inode:${ino}`, `done:127.0.0.1/${ino}/0123456789abcdef`];
    const lock = put(`lock:${ino}/exclusive/${lease}-${ino}`, NUMBER, lease);
    const writes = [put(name, NUMBER), put(inode, RECORD), lock, put(done, NUMBER, lease)];
    return txn([absent(name), present('inode:1'), absent(inode), absent(done)], writes);
  }
  const own = ['head', 'commit:a/0', 'dirtime:1'].map((key) => put(key, NUMBER));
  const commit = (count) => etcd.txn(txn([], [...Array.from({ length: count }, create), ...own]));
  report('etcd: creates a second, one at a time', await medianOf(() => rateOf(SECONDS, 1, () => commit(1))));
  report(
    'etcd: creates a second, 32 a commit, two in flight',
    32 * (await medianOf(() => rateOf(SECONDS, 2, () => commit(32)))),
  );
}

/** Through Node's thread pool, on a disk like those of the comparison. */
async function diskLimits(t, report) {
  const file = join(scratch(t), 'disk');
  await makeSparseFile(file, 4096 * MIB);
  const path = `${execFileSync('losetup', ['--find', '--show', '--direct-io=on', file])}`.trim();
  cleanup(t, () => execFileSync('losetup', ['-d', path]));
  const device = await FileDevice.open(path);
  cleanup(t, () => device.close());
  const piece = new BufferPool(PIECE_BYTES, 1).takeIfIdle().fill(randomBytes(64));
  const block = piece.subarray(0, BLOCK_BYTES);
  const stream = (transfer) => async (round) => {
    const each = (index) => transfer(round * FILE_MIB * MIB + index * PIECE_BYTES, piece);
    const elapsedMs = await timed(() => inParallel((FILE_MIB * MIB) / PIECE_BYTES, 8, each).then(() => device.flush()));
    return (FILE_MIB * 1000) / elapsedMs;
  };
  const scattered = (index) => ((index * 1_000_003) % ((FILE_MIB * MIB) / BLOCK_BYTES)) * BLOCK_BYTES;
  const flushed = (index) => device.write(3072 * MIB + index * BLOCK_BYTES, block).then(() => device.flush());
  report('Disk: MiB written a second, to new blocks', await medianOf(stream(device.write.bind(device))));
  report('Disk: MiB read a second', await medianOf(stream(device.read.bind(device))));
  report(
    'Disk: 4 KiB reads a second, 32 in flight',
    await medianOf(() => rateOf(SECONDS, 32, (index) => device.read(scattered(index), block))),
  );
  report('Disk: 4 KiB writes a second, each flushed', await medianOf(() => rateOf(SECONDS, 1, flushed)));
}

await benchmark(async (t, report) => {
  await etcdLimits(t, report);
  await diskLimits(t, report);
});
