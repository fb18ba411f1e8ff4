import assert from 'node:assert/strict';
import { test } from 'node:test';
import { parseExports, ruleFor } from '#etcfs/nfs/exports.js';
import { OPEN_EXPORT, startCluster } from '../support/cluster.js';
import { attrOf, handleOf, Nfs, ok, statusOf } from '../support/nfs.js';
import { cleanup, wholeFile } from '../support/system.js';
import { Tcp } from '../support/tcp.js';

const file = wholeFile();
const exports = [OPEN_EXPORT, '/pub 127.0.0.2(ro,insecure) 127.0.0.3(rw,insecure) 127.0.0.4(rw,secure)'];
const { nfs, root, node } = await startCluster(file, { exports });
const pub = await handleOf(nfs.mkdir(root, 'pub', { mode: 0o777 }));
const sub = await handleOf(nfs.mkdir(pub, 'sub'));
await ok(nfs.create(pub, 'file', { mode: 0o666 }));

async function from(localAddress) {
  const tcp = await Tcp.open(node.port, { localAddress });
  cleanup(file, () => tcp.close());
  return new Nfs(tcp);
}
const [reader, squashed, unprivileged, stranger] = await Promise.all(
  [2, 3, 4, 5].map((host) => from(`127.0.0.${host}`)),
);

test('MNT resolves any directory of an export, and offers AUTH_UNIX to a probe with AUTH_NULL', async () => {
  assert.deepEqual(await nfs.as(null).mount('//pub/./sub/'), { status: 'OK', handle: sub, flavors: [1, 0] });
  const statuses = await Promise.all(
    ['/none', '/pub/file', `/${'x'.repeat(256)}`].map((path) => statusOf(nfs.mount(path))),
  );
  assert.deepEqual(statuses, ['NOENT', 'NOTDIR', 'NAMETOOLONG']);
});

test('EXPORT lists the exports, and DUMP the mounts until UMNT or UMNTALL', async () => {
  assert.deepEqual(await stranger.exports(), [
    ['/', ['127.0.0.1']],
    ['/pub', ['127.0.0.2', '127.0.0.3', '127.0.0.4']],
  ]);
  await nfs.unmount();
  for (const [client, path] of [
    [nfs, '/'],
    [nfs, '/'],
    [nfs, '/pub'],
    [reader, '/pub'],
  ])
    await ok(client.mount(path));
  assert.deepEqual(await nfs.mounts(), ['127.0.0.1:/', '127.0.0.1:/pub', '127.0.0.2:/pub']);
  await nfs.unmount('/pub');
  assert.deepEqual(await nfs.mounts(), ['127.0.0.1:/', '127.0.0.2:/pub']);
  await reader.unmount();
  assert.deepEqual(await nfs.mounts(), ['127.0.0.1:/']);
});

test('a client that is not listed, or on a high port of a secure export, is refused at MNT and on every call', async () => {
  const handle = await handleOf(reader.mount('/pub'));
  const calls = [
    stranger.mount('/pub'),
    stranger.getattr(handle),
    unprivileged.mount('/pub'),
    unprivileged.readdir(handle),
    reader.mount('/pub/..'),
    reader.getattr(root),
  ];
  assert.deepEqual(await Promise.all(calls.map(statusOf)), Array(6).fill('ACCES'));
});

test('a read-only export refuses every change, and ACCESS says so', async () => {
  const top = await handleOf(reader.mount('/pub'));
  const target = await handleOf(reader.lookup(top, 'file'));
  const changes = [
    ...[
      reader.setattr(target, { size: 1 }),
      reader.write(target, 0, Buffer.of(1)),
      reader.create(top, 'n'),
      reader.mkdir(top, 'n'),
      reader.symlink(top, 'n', 't'),
    ],
    ...[
      reader.mknod(top, 'n', 'fifo'),
      reader.remove(top, 'file'),
      reader.rmdir(top, 'sub'),
      reader.rename(top, 'file', top, 'n'),
      reader.link(target, top, 'n'),
    ],
  ];
  assert.deepEqual(await Promise.all(changes.map(statusOf)), Array(10).fill('ROFS'));
  assert.deepEqual([(await ok(reader.access(target))).granted, await statusOf(reader.read(target, 0, 1))], [1, 'OK']);
});

test('root is squashed unless the export says otherwise, and AUTH_NULL always is', async () => {
  const top = await handleOf(squashed.mount('/pub'));
  const made = [
    squashed.create(top, 'a'),
    squashed.as({ uid: 5, gid: 0 }).create(top, 'b'),
    nfs.create(pub, 'c'),
    nfs.as(null).create(pub, 'd'),
  ];
  assert.deepEqual(
    (await Promise.all(made.map(attrOf))).map(({ uid, gid }) => `${uid}:${gid}`),
    ['65534:65534', '5:65534', '0:0', '65534:65534'],
  );
});

test('`..` stops at the top of an export, and no call joins two exports', async () => {
  const top = await handleOf(squashed.mount('/pub'));
  assert.deepEqual(await handleOf(squashed.lookup(await handleOf(squashed.mount('/pub/sub')), '..')), top);
  assert.deepEqual(await handleOf(squashed.lookup(top, '..')), top);
  assert.equal(await statusOf(nfs.rename(pub, 'file', top, 'moved')), 'XDEV');
});

test('the narrowest rule decides, and the defaults are those of exports(5)', () => {
  const [parsed] = parseExports([' /a/\t*(INSECURE)  10.0.0.0/8(rw,no_root_squash)\r', '/a 10.1.2.3 fd00::/64(rw,ro)']);
  const rule = (address, port = 1023) => {
    const found = ruleFor(parsed, { address, port });
    return found && [found.clients, found.readOnly, found.squashRoot];
  };
  assert.deepEqual(rule('192.0.2.1', 50_000), ['*', true, true]);
  assert.deepEqual([rule('10.9.9.9'), rule('10.9.9.9', 1024)], [['10.0.0.0/8', false, false], undefined]);
  assert.deepEqual(
    [rule('10.1.2.3'), rule('fd00::1')],
    [
      ['10.1.2.3', true, true],
      ['fd00::/64', true, true],
    ],
  );
});

test('a line that cannot be honoured is refused with its cause', () => {
  const causes = {
    'data *(rw)': /absolute path/,
    '/': /names no clients/,
    '/ * (rw)': /no space between/,
    '/ *(rw, insecure)': /with no spaces/,
    '/ *(rw,constructor)': /unknown option "constructor"/,
    '/ server(rw)': /"server" is not \*, an IP address/,
    '/ 10.0.0.0/33(rw)': /is not \*, an IP address/,
  };
  for (const [line, cause] of Object.entries(causes)) assert.throws(() => parseExports([line]), cause);
});
