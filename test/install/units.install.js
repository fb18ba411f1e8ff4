// Slow, since Node starts four times under emulation: test/kernel/run test/install/units.install.js
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { startCluster } from '../support/cluster.js';
import { startEtcd } from '../support/etcd.js';
import { checkStore } from '../support/invariants.js';
import { handleOf } from '../support/nfs.js';
import { repository, requireTool, scratch } from '../support/system.js';
import { bootGuest, HOST } from '../kernel/guest.js';

/** Installs as the manual does, and has systemd run /host/steps, with none of the distribution's own units. */
const BOOT = `
  mkdir -p /opt/etcfs /etc/etcfs /units/service.d
  mount --bind '${repository('')}' /opt/etcfs
  rm -f /usr/local/bin/{node,etcfs} && touch /usr/local/bin/node && mount --bind '${process.execPath}' /usr/local/bin/node
  ln -s /opt/etcfs/bin/etcfs /usr/local/bin/
  cp /opt/etcfs/systemd/*.service /units/
  systemd-sysusers /opt/etcfs/systemd/etcfs.sysusers
  cp /host/*.yml /host/exports /etc/etcfs/
  modprobe -a loop nfsv3
  losetup /dev/loop0 /host/disk && chgrp disk /dev/loop0 && chmod 660 /dev/loop0

  echo '[Unit]' | tee /units/{sysinit,basic}.target >/dev/null
  # Under emulation on a busy machine, Node may take minutes to start.
  printf '%s\\n' '[Service]' StandardOutput=append:/host/log TimeoutSec=infinity >/units/service.d/test.conf
  mkdir /units/etcfs.service.d
  printf '%s\\n' '[Service]' DevicePolicy=closed 'DeviceAllow=/dev/loop0 rw' >/units/etcfs.service.d/device.conf
  printf '%s\\n' '[Unit]' SuccessAction=exit-force FailureAction=exit-force \\
    '[Service]' Type=oneshot 'ExecStart=bash -euxo pipefail /host/steps' >/units/steps.service
  mount -t cgroup2 cgroup /sys/fs/cgroup
  container=test SYSTEMD_UNIT_PATH=/units SYSTEMD_GENERATOR_PATH=/none \\
    unshare --pid --fork --mount-proc /lib/systemd/systemd --unit=steps.service --show-status=no || true
  cat /host/log
  test -e /host/passed`;

const STEPS = `
  PS4='+ $SECONDS '
  systemctl start etcfs-mount@mnt-etcfs
  test "$(ps -o user= "$(systemctl show -P MainPID etcfs)")" = etcfs
  test "$(cat "/sys/class/bdi/$(mountpoint -d /mnt/etcfs)/max_ratio")" = 10
  head -c 8M /dev/urandom | tee /host/random >/mnt/etcfs/random
  findmnt -no OPTIONS /mnt/etcfs | grep 'vers=3,.*,hard,.*local_lock=none'
  flock /mnt/etcfs/random sh -c '! flock --nonblock /mnt/etcfs/random true'

  exec 3>/mnt/etcfs/open
  echo before >&3
  systemctl kill --signal KILL etcfs
  echo during >&3
  sync /mnt/etcfs/open
  systemctl start etcfs

  echo '/ 127.0.0.1(ro,no_root_squash)' >/etc/etcfs/exports
  systemctl reload etcfs
  while touch /mnt/etcfs/random; do sleep 0.2; done
  cp /host/exports /etc/etcfs/
  systemctl reload etcfs
  until touch /mnt/etcfs/random; do sleep 0.2; done

  echo after >&3
  # Closing a file takes the node, so it is a working directory that keeps the mount busy.
  exec 3>&-
  (cd /mnt/etcfs && touch /host/busy && exec sleep infinity) &
  until [ -e /host/busy ]; do sleep 0.2; done
  systemctl stop etcfs
  test -z "$(findmnt -t nfs)"
  test "$(systemctl show -P Result etcfs)" = success

  systemctl start etcfs-gateway
  test "$(head -c 8 </dev/tcp/127.0.0.1/10809)" = NBDMAGIC
  systemctl stop etcfs-gateway
  test "$(systemctl show -P Result etcfs-gateway)" = success
  touch /host/passed`;

test('the units run, and the loopback mount outlives a crash of its node, and goes before a node that is stopped', async (t) => {
  requireTool('systemctl', "Debian's systemd");
  const [etcd, folder] = [await startEtcd(t, { host: HOST }), scratch(t)];
  const device = join(folder, 'disk');
  writeFileSync(device, Buffer.alloc(64 << 20));
  const { addNode, raw } = await startCluster(t, { etcd, nodes: 0, device });
  const files = {
    'etcfs.yml': `{ etcd-endpoints: '${etcd.endpoints}', block-device: /dev/loop0, node-id: guest, lease-ttl: 60s,
      listen: '127.0.0.1:2049', exports: /etc/etcfs/exports }`,
    'gateway.yml': `{ etcd-endpoints: '${etcd.endpoints}', block-device: /dev/loop0, listen: '127.0.0.1:10809' }`,
    exports: '/ 127.0.0.1(rw,no_root_squash)\n',
    steps: STEPS,
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text);
  await bootGuest(t, folder, BOOT).finished();

  assert.deepEqual(await raw.keys('arena:'), [], 'the second run took back the arenas of the first, and left cleanly');
  const { nfs } = await addNode('host');
  const contents = async (name) => nfs.contents(await handleOf(nfs.lookup(await handleOf(nfs.mount()), name)));
  assert.equal(`${await contents('open')}`, 'before\nduring\nafter\n');
  assert((await contents('random')).equals(readFileSync(join(folder, 'random'))));
  checkStore(await raw.all());
});
