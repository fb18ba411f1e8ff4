import assert from 'node:assert/strict';
import { test } from 'node:test';
import { eventually, freePort, inParallel, launch, repository } from './system.js';

// By chance alone, some thirty of twice this many would be drawn twice.
const PORTS = 500;

test('no port is handed out twice, in one process or across two, though nothing listens on it yet', async (t) => {
  const script = `
    const { freePort, inParallel } = await import(process.argv[1]);
    console.log(JSON.stringify(await inParallel(${PORTS}, 8, freePort)));
    setInterval(() => {}, 1000);`;
  const other = launch(t, process.execPath, [
    '--input-type=module',
    '-e',
    script,
    repository('test/support/system.js'),
  ]);
  const ours = await inParallel(PORTS, 8, freePort);
  await eventually('the ports of the other process', () => other.stdout.endsWith('\n'));
  assert.equal(new Set([...ours, ...JSON.parse(other.stdout)]).size, 2 * PORTS);
});
