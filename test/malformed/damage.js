// What the tests of damaged records share.
import assert from 'node:assert/strict';
import { startCluster } from '../support/cluster.js';
import { ctlFor } from '../support/etcfsctl.js';
import { handleOf, ok, statusOf } from '../support/nfs.js';
import { seeded } from '../support/seeded.js';

export const BLOCK = 4096;
export const MIB = 1 << 20;

export function uint64(value) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64BE(BigInt(value));
  return bytes;
}

/** Each turns a sound value into a damaged one. `absurd` is one that is well formed, but for its numbers. */
export const KINDS = {
  truncated: (sound) => sound.subarray(0, sound.length >> 1),
  empty: () => '',
  garbage: (sound) => seeded(sound.length).bytes(sound.length + 3),
  absurd: (_, absurd) => absurd,
};

/** Two real nodes on a disk that is small enough to fill. */
export async function startDamageable(t, options) {
  const cluster = await startCluster(t, { nodes: 2, size: '16M', arena: '1M', ...options });
  const { nodes, raw, root, etcd } = cluster;
  const ctl = ctlFor(t, etcd);
  let names = 0;
  const newName = () => `n${++names}`;

  async function newFile(data, nfs = cluster.nfs) {
    const name = newName();
    const { handle, attr } = await ok(nfs.create(root, name));
    await ok(nfs.write(handle, 0, data));
    return { name, handle, ino: attr.ino };
  }

  const stop = () =>
    Promise.all(nodes.map(async ({ process }) => assert.equal(await process.stop(), 0, process.stderr)));
  const start = () => Promise.all(nodes.map((node) => node.start()));

  return {
    ...cluster,
    newName,
    newFile,
    stop,
    start,
    compact: async () => raw.client.kv.compact({ revision: await raw.revision(), physical: true }),

    /** Plants what `damage` gives, under the running nodes or between a stop and a start. */
    async plant(when, damage) {
      if (when === 'before a start') await stop();
      await raw.plant(await damage());
      if (when === 'before a start') await start();
    },

    /** Each node makes a file, and the other reads it. */
    async assertServing() {
      for (const [writer, reader] of [nodes, nodes.toReversed()]) {
        const data = Buffer.from(newName().repeat(2000));
        const { handle, name } = await newFile(data, writer.nfs);
        assert.deepEqual(await reader.nfs.contents(handle), data);
        assert((await reader.nfs.names(root)).includes(name));
        await ok(reader.nfs.remove(root, name));
      }
    },

    /** Has each node write until there is no room, and resolves to how many bytes fitted. */
    async fill() {
      const files = [];
      for (const [index, { nfs }] of nodes.entries()) {
        const [name, byte] = [newName(), index + 1];
        const file = { name, byte, size: 0, handle: await handleOf(nfs.create(root, name)) };
        for (const step of [MIB / 2, 8 * BLOCK, BLOCK]) {
          let status;
          while ((status = await statusOf(nfs.write(file.handle, file.size, Buffer.alloc(step, byte)))) === 'OK')
            file.size += step;
          assert.equal(status, 'NOSPC');
        }
        files.push(file);
      }
      for (const { name, handle, byte, size } of files) {
        assert((await cluster.nfs.contents(handle)).equals(Buffer.alloc(size, byte)));
        await ok(cluster.nfs.remove(root, name));
      }
      return files.reduce((sum, { size }) => sum + size, 0);
    },

    /** The keys that fsck names. */
    async fsck() {
      const { stdout, stderr } = await ctl.run('--json', 'fsck');
      assert.equal(stderr, '');
      return JSON.parse(stdout).findings.map(({ key }) => key);
    },
    /** Each gives its report, or one line that says why not. */
    async assertReports() {
      for (const command of ['status', 'members', 'arenas', 'locks', 'scrub']) {
        const { stdout, stderr } = await ctl.run(command);
        assert.match(stderr, stdout === '' ? /^etcfsctl: .*damaged.*\n$/ : /^$/, command);
      }
    },
    ctl,
  };
}
