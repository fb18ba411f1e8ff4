import { defineLocks } from './ctl/locks-command.js';
import { defineMembers } from './ctl/members-command.js';
import { addEtcdOptions } from './etcd-options.js';
import { option, runProgram } from './program.js';

await runProgram('etcfsctl', 'Looks at an EtcFS cluster through its etcd.', (program) => {
  addEtcdOptions(program).addOption(option('--json', 'print JSON')).configureHelp({ showGlobalOptions: true });
  defineMembers(program.command('members'));
  defineLocks(program.command('locks'));
});
