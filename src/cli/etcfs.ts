import { defineDev } from './dev-command.js';
import { defineGateway } from './gateway-command.js';
import { defineInit } from './init-command.js';
import { runProgram } from './program.js';
import { defineServe } from './serve-command.js';

await runProgram('etcfs', 'A cluster filesystem on etcd and one shared disk, served over NFSv3.', (program) => {
  defineDev(program.command('dev'));
  defineInit(program.command('init'));
  defineServe(program.command('serve'));
  defineGateway(program.command('gateway'));
});
