import type { Command } from 'commander';
import type { KeyValue } from '../../etcd/etcd.js';
import { getUnder, txn } from '../../etcd/requests.js';
import * as keys from '../../meta/keys.js';
import type { LockMode } from '../../meta/keys.js';
import { printable } from '../../runtime/printable.js';
import { examples, reporting } from './command.js';
import { listFileLocks } from './file-locks.js';
import { defineClear } from './locks-clear-command.js';
import { table } from './output.js';

interface InodeLock {
  readonly ino: number;
  /** Null between one holder and the next. */
  mode: LockMode | null;
  readonly holders: string[];
  /** In the order in which they asked. */
  readonly waiters: string[];
}

export function defineLocks(command: Command): void {
  command
    .description("list the clients' file locks and the nodes' inode locks, with those who wait for them")
    .option('--paths', 'name the locked files, which reads every directory');
  examples(command, 'locks', 'locks --paths', 'locks clear 10.0.0.7');
  defineClear(command.command('clear'));
  reporting(command, async (context) => {
    const files = await listFileLocks(context, command.opts<{ paths?: true }>().paths ?? false);
    const [held, wanted] = (await context.etcd.txn(txn([], [getUnder(keys.LOCKS), getUnder(keys.LOCK_WANTS)]))).results;
    const inodeLocks = inodeLocksOf(held!.found, wanted!.found);
    const rows = inodeLocks.map(({ ino, mode, holders, waiters }) => [
      ino,
      mode ?? '-',
      holders.join() || '-',
      waiters.join() || '-',
    ]);
    const inodes = table(['INODE', 'MODE', 'HOLDERS', 'WAITERS'], rows, 'No inode is locked.');
    return { ...files, json: { inodeLocks, ...files.json }, text: `${files.text}\n\n${inodes}` };
  });
}

function inodeLocksOf(held: readonly KeyValue[], wanted: readonly KeyValue[]): InodeLock[] {
  const locks = new Map<number, InodeLock>();
  const lockAt = (key: string): InodeLock => {
    const ino = Number(keys.partsOf(key)[0]);
    if (!locks.has(ino)) locks.set(ino, { ino, mode: null, holders: [], waiters: [] });
    return locks.get(ino)!;
  };
  for (const { key, value } of held) {
    const lock = lockAt(key);
    if (lock.mode !== 'exclusive') lock.mode = keys.partsOf(key)[1] === 'shared' ? 'shared' : 'exclusive';
    lock.holders.push(printable(value.toString('latin1')));
  }
  for (const { key, value } of wanted.toSorted((a, b) => a.revision - b.revision))
    lockAt(key).waiters.push(printable(value.toString('latin1')));
  return [...locks.values()].sort((a, b) => a.ino - b.ino);
}
