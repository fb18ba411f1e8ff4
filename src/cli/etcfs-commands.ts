import type { Command } from 'commander';
import { defineDev } from './dev-command.js';
import { defineGateway } from './gateway-command.js';
import { defineInit } from './init-command.js';
import { defineMount } from './mount-command.js';
import { defineServe } from './serve-command.js';

export function defineEtcfs(program: Command): void {
  defineDev(program.command('dev'));
  defineInit(program.command('init'));
  defineServe(program.command('serve'));
  defineGateway(program.command('gateway'));
  defineMount(program.command('mount'));
}
