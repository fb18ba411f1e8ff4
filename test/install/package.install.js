// Slow, and needs the npm registry: node --test test/install/package.install.js
import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { hardMount } from '../support/cluster.js';
import { handleOf, ok } from '../support/nfs.js';
import { eventually, freePort, launch, repository, run, scratch } from '../support/system.js';

async function shell(t, cwd, script, ...args) {
  const { status, stderr } = await run(t, 'bash', ['-euo', 'pipefail', '-c', script, 'bash', ...args], { cwd });
  assert.equal(status, 0, stderr);
}

/** Installs from a new repository of this checkout's tracked files, which is then deleted. Returns the prefix. */
async function install(t, script) {
  const directory = scratch(t);
  await shell(
    t,
    directory,
    `mkdir clone 'my prefix'
     git -C "$1" ls-files -z | tar -C "$1" --null -T - -c | tar -C clone -x
     (cd clone; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm test)
     ${script}
     rm -rf clone`,
    repository(''),
  );
  return join(directory, 'my prefix');
}

async function assertServes(t, bin, installed) {
  const [cwd, port] = [scratch(t), await freePort()];
  const dev = launch(t, join(bin, 'etcfs'), ['dev', '--dir', 'data', '--listen', `127.0.0.1:${port}`], { cwd });
  await eventually('dev to serve', () => dev.stdout.includes('Ctrl-C') || dev.status !== undefined);
  assert.equal(dev.status, undefined, dev.stderr);
  const nfs = hardMount(t, () => port);
  const file = await handleOf(nfs.create(await handleOf(nfs.mount()), 'f'));
  await ok(nfs.write(file, 0, Buffer.from('installed')));
  assert.equal(`${await nfs.contents(file)}`, 'installed');
  const [etcd] = /http:[\d/.:]+\d/.exec(dev.stdout);
  assert.match((await run(t, join(bin, 'etcfsctl'), ['--etcd-endpoints', etcd, 'members'])).stdout, /^dev1 /m);
  assert.equal(await dev.stop(), 0);
  for (const folder of ['systemd', 'docs'])
    assert.deepEqual(readdirSync(join(installed, folder)), readdirSync(repository(folder)));
}

const assertServesGlobally = (t, prefix) =>
  assertServes(t, join(prefix, 'bin'), join(prefix, 'lib/node_modules/etcfs-nfs'));

test("npm pack's tarball installs with no registry, and serves", async (t) => {
  const script = `(cd clone; npm pack)
    npm install --global --prefix 'my prefix' --offline --cache empty ./clone/etcfs-nfs-*.tgz`;
  await assertServesGlobally(t, await install(t, script));
});

test('a git URL installs globally, and serves', async (t) => {
  await assertServesGlobally(
    t,
    await install(t, `npm install --global --prefix "$PWD/my prefix" "git+file://$PWD/clone"`),
  );
});

test('a git URL installs into a project, and serves', async (t) => {
  const project = await install(t, `(cd 'my prefix'; echo {} >package.json; npm install "git+file://$OLDPWD/clone")`);
  await assertServes(t, join(project, 'node_modules/.bin'), join(project, 'node_modules/etcfs-nfs'));
});
