import type { Command } from 'commander';

export function defineGateway(command: Command): void {
  command.description('share a disk with the nodes over NBD, and fence them from it');
}
