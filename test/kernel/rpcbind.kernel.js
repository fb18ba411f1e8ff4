import assert from 'node:assert/strict';
import { test } from 'node:test';
import { hardMount, startCluster } from '../support/cluster.js';
import { handleOf, Nfs, ok, opaque } from '../support/nfs.js';
import { Locker, NLM, PORTMAP } from '../support/nlm.js';
import { eventually, launch, requireTool, run, scratch } from '../support/system.js';
import { Tcp } from '../support/tcp.js';
import { boundSocket, Udp } from '../support/udp.js';
import { HOST, NOT_ROOT, shell } from './guest.js';

const OURS = [
  '100003 3 tcp',
  '100005 3 tcp',
  '100005 3 udp',
  '100021 4 tcp',
  '100021 4 udp',
  '100024 1 tcp',
  '100024 1 udp',
];
/** What the kernel's lockd does at the host's first mount. */
async function takeNlmAsRoot() {
  const socket = await Tcp.open(undefined, { path: '/run/rpcbind.sock' });
  const change = (procedure, ...texts) =>
    new Nfs(socket).rpc(PORTMAP, procedure, [NLM, 4, texts.map(opaque)], (d) => d.bool());
  assert.deepEqual([await change(2, '', '', ''), await change(1, 'tcp', '0.0.0.0.16.0', '')], [true, true]);
  socket.close();
}

test('a node registers with a real rpcbind, shares NSM with rpc.statd, and leaves as it found things', async (t) => {
  requireTool('rpcbind', "Debian's rpcbind");
  const entries = async () =>
    [...(await run(t, 'rpcinfo', ['-p'])).stdout.matchAll(/(\d+) +(\d) +(\w+) +(\d+)/g)].map((row) => row.slice(1));
  const at = async (isPort) =>
    (await entries())
      .filter((row) => isPort(row[3]))
      .map((row) => row.slice(0, 3).join(' '))
      .sort()
      .join();
  const weHave = (what, expected) =>
    eventually(what, async () => (await at((port) => port === '2049')) === expected.join());
  async function startRpcbind() {
    const rpcbind = launch(t, 'rpcbind', ['-f']);
    await eventually('rpcbind', async () => (await entries()).length > 0);
    return rpcbind;
  }
  const rpcbind = await startRpcbind();
  const { addNode } = await startCluster(t, { nodes: 0, exports: ['/ *(ro,insecure)'] });
  const node = await addNode('a', ['--listen', `${HOST}:2049`], NOT_ROOT);
  assert.deepEqual([node.logs('mount with')[0].options, await at((port) => port === '2049')], ['vers=3', OURS.join()]);
  assert.match(await shell(t, `showmount -e ${HOST}`), /^\/ \*$/m);

  const second = await addNode('b', ['--listen', '127.0.0.1:2049']);
  assert.equal(await at((port) => port === '2049'), OURS.join());
  await second.process.stop();
  await weHave('the entries after a neighbour has left', OURS);
  await rpcbind.freeze();
  // Linux asks for FSINFO as it mounts, and the reply waits for a look at rpcbind.
  const local = hardMount(t, () => 2049, { host: HOST });
  for (let looks = 0; looks < 2; looks++) await ok(local.fsinfo(await handleOf(local.mount())));
  assert.equal(node.logs('mount with').length, 1, 'a slow rpcbind changes no advice');
  await rpcbind.stop('SIGKILL');
  await startRpcbind();
  await weHave('the entries after a restart of rpcbind', OURS);
  await takeNlmAsRoot();
  await weHave("the kernel's entry", OURS);

  await node.process.stop();
  assert.equal(await at((port) => port !== '111'), '100021 4 tcp');
  const wide = await addNode('c', ['--listen', '0.0.0.0:2049']);
  const states = scratch(t);
  await shell(t, `mkdir ${states}/sm ${states}/sm.bak`);
  const statd = launch(t, 'rpc.statd', ['-F', '-d', '--no-notify', '-P', states]);
  await weHave(
    'statd to keep TCP',
    OURS.filter((entry) => entry !== '100024 1 tcp'),
  );
  const udp = new Udp(await boundSocket(t, '127.0.0.1'), '127.0.0.1', 2049);
  await new Locker(udp, { name: 'another-server' }).notify();
  await eventually('statd to hear the notice', () => statd.stderr.includes('SM_NOTIFY from another-server'));
  const monitor = (name) => new Nfs(udp).rpc(100024, 2, opaque(name), (d) => [d.word(), d.word()][0], 1);
  assert.deepEqual([await monitor('127.0.0.1'), await monitor('192.0.2.9')], [0, 1]);
  await wide.process.stop();
  assert.equal(await at((port) => port !== '111'), '100021 4 tcp,100024 1 tcp,100024 1 udp');
});
