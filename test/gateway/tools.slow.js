// The NBD clients that people use, against real processes.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeCertificates } from '../support/certificates.js';
import { startCluster } from '../support/cluster.js';
import { checkStore } from '../support/invariants.js';
import { RawNbd, sparseFile, startGateway, tool, toolOk, TRIM, WRITE, ZERO } from '../support/nbd.js';
import { handleOf, ok } from '../support/nfs.js';
import { freePort, scratch, wholeFile } from '../support/system.js';

const MIB = 1 << 20;
const SIZE = 16 * MIB;
const file = wholeFile();
const { etcd, raw, addNode } = await startCluster(file, { nodes: 0 });
const nbdPort = await freePort();
const exporting = (port) => ['--nbd-listen', `127.0.0.1:${port}`, '--nbd-export', 'vm=/disks/vm é.img'];
const node = await addNode('a', [...exporting(nbdPort), '--nbd-export-ro', 'ro=/disks/vm é.img']);
const disks = await handleOf(node.nfs.mkdir(await handleOf(node.nfs.mount()), 'disks'));
const image = await handleOf(node.nfs.create(disks, Buffer.from('vm é.img')));
await ok(node.nfs.setattr(image, { size: SIZE }));
const gateway = await startGateway(file, etcd, await sparseFile(file, SIZE));
const exportUri = `nbd://127.0.0.1:${nbdPort}`;

function sampleImage(t, zeroMib) {
  const [path, bytes] = [join(scratch(t), 'sample'), randomBytes(SIZE).fill(0, zeroMib * MIB, (zeroMib + 6) * MIB)];
  writeFileSync(path, bytes);
  return { path, bytes };
}

for (const [kind, uri, names] of [
  ['a gateway', gateway.uri, ['']],
  ['a file export', `${exportUri}/vm`, ['vm', 'ro']],
]) {
  test(`nbdinfo lists and describes ${kind}`, async (t) => {
    const { protocol, structured, exports } = JSON.parse(await toolOk(t, 'nbdinfo', '--list', '--json', uri));
    assert.deepEqual(
      [protocol, structured, exports.map((each) => each['export-name'])],
      ['newstyle-fixed', true, names],
    );
    const [first] = exports;
    assert.deepEqual(
      [first['export-size'], first.contexts, first.is_read_only, first.block_size_maximum],
      [SIZE, ['base:allocation'], false, 32 * MIB],
    );
    for (const feature of ['flush', 'fua', 'trim', 'zero', 'df', 'multi_conn'])
      assert(first[`can_${feature}`], feature);
  });

  test(`nbdcopy and qemu-img copy to and from ${kind}`, async (t) => {
    const [first, second, copy] = [sampleImage(t, 1), sampleImage(t, 8), join(scratch(t), 'copy')];
    await toolOk(t, 'nbdcopy', '--flush', first.path, uri);
    await toolOk(t, 'nbdcopy', uri, copy);
    assert(readFileSync(copy).equals(first.bytes));
    await toolOk(t, 'qemu-img', 'convert', '-n', '-f', 'raw', '-O', 'raw', second.path, uri);
    await toolOk(t, 'qemu-img', 'compare', '-f', 'raw', '-F', 'raw', second.path, uri);
    assert.equal((await tool(t, 'qemu-img', 'compare', '-f', 'raw', '-F', 'raw', first.path, uri)).status, 1);
    if (uri === gateway.uri) return;
    assert((await node.nfs.contents(image)).equals(second.bytes));
    const map = JSON.parse(await toolOk(t, 'nbdinfo', '--map', '--json', uri));
    assert.deepEqual(map.map(({ length, type }) => `${length / MIB}:${type}`).join(), '8:0,6:3,2:0');
  });

  test(`fio verifies its random writes to ${kind}`, async (t) => {
    const job = [
      '--name=check',
      '--ioengine=nbd',
      `--uri=${uri}`,
      '--rw=randwrite',
      '--bsrange=512-64k',
      '--iodepth=16',
    ];
    const report = await toolOk(t, 'fio', ...job, '--size=8M', '--fsync=32', '--verify=crc32c', '--verify_fatal=1');
    assert.match(report, /err= 0[^]*READ:.*io=8\d{3}KiB/);
    checkStore(await raw.all());
  });
}

test('a read-only export or gateway refuses every change', async (t) => {
  const readOnly = await startGateway(t, etcd, await sparseFile(t, SIZE), ['--read-only']);
  for (const client of [await RawNbd.open(t, nbdPort, 'ro'), await RawNbd.open(t, readOnly.port)]) {
    const answers = [client.status(WRITE, 0, Buffer.of(1)), client.status(TRIM, 0, MIB), client.status(ZERO, 0, MIB)];
    assert.deepEqual([client.readOnly, await Promise.all(answers)], [true, ['EPERM', 'EPERM', 'EPERM']]);
  }
  await toolOk(t, 'qemu-img', 'compare', '-f', 'raw', '-F', 'raw', `${exportUri}/ro`, `${exportUri}/vm`);
});

test('with a CA, only a client that has a certificate from it gets in', async (t) => {
  const [path, foreign, port] = [makeCertificates(t), makeCertificates(t), await freePort()];
  const tls = ['--nbd-cacert', path('ca.crt'), '--nbd-cert', path('server.crt'), '--nbd-key', path('server.key')];
  await addNode('secure', [...exporting(port), ...tls]);
  const attempt = (from) => {
    const directory = scratch(t);
    const files = { 'ca-cert.pem': path('ca.crt') };
    if (from) Object.assign(files, { 'client-cert.pem': from('client.crt'), 'client-key.pem': from('client.key') });
    for (const [name, source] of Object.entries(files)) copyFileSync(source, join(directory, name));
    const server = `server.type=inet,server.host=127.0.0.1,server.port=${port}`;
    const credentials = `tls-creds-x509,id=tls,endpoint=client,dir=${directory}`;
    return tool(
      t,
      'qemu-img',
      'info',
      '--object',
      credentials,
      '--image-opts',
      `driver=nbd,${server},export=vm,tls-creds=tls`,
    );
  };
  const admitted = await attempt(path);
  assert.match(admitted.stdout, /16 MiB/, admitted.stderr);
  assert.deepEqual([(await attempt(foreign)).status, (await attempt()).status], [1, 1]);
  await assert.rejects(RawNbd.open(t, port, 'vm'), /TLS_REQD/);
  const eager = await RawNbd.greet(t, port);
  eager.socket.write(Buffer.from('IHAVEOPT\0\0\0\x05\0\0\0\0IHAVEOPT\0\0\0\x03\0\0\0\0'));
  await assert.rejects(eager.take(1), /closed/, 'bytes sent before TLS must not count as sent under it');
});

test('a node that stops closes its exports, and leaves no hold behind', async (t) => {
  const client = await RawNbd.open(t, nbdPort, 'vm');
  assert.equal(await node.process.stop(), 0);
  assert.deepEqual([await client.status(TRIM, 0, MIB), await raw.keys('hold:')], ['closed', []]);
});
