import assert from 'node:assert/strict';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { startEtcd } from '../support/etcd.js';
import { checkStore, parseExtent } from '../support/invariants.js';
import { bootGuest, folderWithTree, HOST, shell } from './guest.js';

const FLOATING = '192.0.2.100';

test('Linux copies a tree while its node is killed and the address moves, and sees no error', async (t) => {
  const etcd = await startEtcd(t, { host: HOST });
  const { addNode, raw } = await startCluster(t, {
    etcd,
    nodes: 0,
    size: '4G',
    exports: ['/ 192.0.2.0/24(rw,no_root_squash)'],
  });
  const nodes = [];
  for (const [index, id] of ['a', 'b', 'c'].entries()) {
    await shell(
      t,
      `ip netns add ${id}
      ip link add guestlink${id} type veth peer name eth0 netns ${id} && ip link set guestlink${id} master guestbr up
      ip -n ${id} addr add 192.0.2.${50 + index}/24 dev eth0 && ip -n ${id} link set eth0 up`,
    );
    nodes.push(await addNode(id, ['--listen', '0.0.0.0:2049'], ['ip', 'netns', 'exec', id]));
  }
  const giveAddress = ({ id }) =>
    shell(
      t,
      `ip -n ${id} addr add ${FLOATING}/24 dev eth0; ip netns exec ${id} busybox arping -qU -c 1 -I eth0 ${FLOATING} || true`,
    );
  await giveAddress(nodes[0]);

  const mount = `mount -t nfs -o vers=3,tcp,port=2049,mountport=2049,nolock ${FLOATING}:/ /mnt`;
  const guest = bootGuest(
    t,
    await folderWithTree(t),
    `mkdir /tmp/tree && tar -C /tmp/tree -xf /host/tree.tar && head -c 60M /dev/urandom >/tmp/large
    ${mount}
    tell mounted
    cp -a /tmp/tree /mnt/tree
    cp /tmp/large /mnt/large
    await moved
    umount /mnt && ${mount}
    cd /mnt/tree && sha256sum --quiet -c /host/sums && cmp /tmp/large /mnt/large`,
  );

  /** As when a machine loses power: its clients get no reset. */
  async function failOver(from, to) {
    await shell(t, `ip link set guestlink${from.id} down`);
    await from.process.stop('SIGKILL');
    await giveAddress(to);
  }
  await guest.await('mounted');
  await guest.until('the copy to be under way', async () => (await raw.keys('extent:')).length >= 15);
  await failOver(nodes[0], nodes[1]);
  await guest.until('the large file to be under way', async () => (await raw.keys('arena:b/')).length >= 2);
  await failOver(nodes[1], nodes[2]);
  guest.tell('moved');
  await guest.finished();

  const writers = new Set([...(await raw.all('extent:')).values()].map((value) => parseExtent(value).node));
  assert.deepEqual([...writers].sort(), ['a', 'b', 'c']);
  checkStore(await raw.all());
});
