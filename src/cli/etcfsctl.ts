import { Option } from 'commander';
import { listMembers } from '../cluster/members.js';
import { requireFormat, withEtcd } from '../daemon/connect.js';
import { printable } from '../runtime/refusal.js';
import { addEtcdOptions, etcdAccess, type EtcdOptions } from './etcd-options.js';
import { runProgram } from './program.js';

interface Flags extends EtcdOptions {
  readonly json?: true;
}

function table(rows: readonly (readonly string[])[]): string {
  const cells = rows.map((row) => row.map(printable));
  const width = (column: number): number => Math.max(...cells.map((row) => row[column]!.length));
  return cells
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(width(column)))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}

await runProgram('etcfsctl', 'Looks at an EtcFS cluster through its etcd.', (program) => {
  addEtcdOptions(program).addOption(new Option('--json', 'print JSON'));
  program
    .command('members')
    .description('list the nodes that are alive')
    .action(async () => {
      const flags = program.opts<Flags>();
      const access = etcdAccess(flags);
      const members = await withEtcd(access, (etcd, format) => {
        requireFormat(format, access);
        return listMembers(etcd);
      });
      const rows = members.map(({ node, generation, address, joinedAt }) => [
        node,
        String(generation),
        address,
        joinedAt,
      ]);
      console.log(flags.json ? JSON.stringify(members) : table([['NODE', 'GENERATION', 'ADDRESS', 'JOINED'], ...rows]));
    });
});
