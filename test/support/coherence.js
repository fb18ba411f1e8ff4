import assert from 'node:assert/strict';
import { attrOf, handleOf, ok, statusOf } from './nfs.js';
import { seeded } from './seeded.js';
import { inParallel } from './system.js';

const WIDTH = 16;

/** In each round one node acknowledges a change of a name, of data and of attributes, and another must show each. */
export async function checkCoherence({ nodes, nfs, root }, rounds) {
  await inParallel(WIDTH, WIDTH, async (lane) => {
    const random = seeded(lane);
    const directory = await handleOf(nfs.mkdir(root, `coherence${lane}`));
    const file = await handleOf(nfs.create(directory, 'file'));
    for (let round = lane, named = false; round < rounds; round += WIDTH, named = !named) {
      const first = random.below(nodes.length);
      const [writer, reader] = [
        nodes[first].nfs,
        nodes[(first + 1 + random.below(nodes.length - 1)) % nodes.length].nfs,
      ];

      const { ctime } = await attrOf(reader.getattr(directory));
      const { wcc } = await ok(named ? writer.remove(directory, 'name') : writer.create(directory, 'name'));
      const [found, names, times] = await Promise.all([
        statusOf(reader.lookup(directory, 'name')),
        reader.names(directory),
        attrOf(reader.getattr(directory)),
      ]);
      assert.deepEqual([found, names, times], [named ? 'NOENT' : 'OK', named ? ['file'] : ['file', 'name'], wcc.after]);
      assert.notEqual(times.ctime, ctime);

      const data = Buffer.from(`round ${round}`);
      const written = await ok(writer.write(file, round, data, { stable: random.chance(0.3) }));
      const read = await ok(reader.read(file, round, data.length));
      assert.deepEqual(
        [read.data, read.attr.size, read.attr.ctime],
        [data, round + data.length, written.wcc.after.ctime],
      );

      const wanted = random.pick([{ mode: 0o600 + (round % 64) }, { mtime: BigInt(round) }, { size: round }]);
      const { after } = (await ok(writer.setattr(file, wanted))).wcc;
      assert.deepEqual(await attrOf(reader.getattr(file)), { ...after, ...wanted });
    }
  });
}
