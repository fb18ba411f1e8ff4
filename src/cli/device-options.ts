import type { Option } from 'commander';
import { option } from './program.js';
import * as values from './values.js';

export const deviceOption = (): Option =>
  option('--block-device <path>', 'the shared block device, or a file').makeOptionMandatory();
export const arenaOption = (): Option =>
  option('--arena-size <size>', 'how much of the device a node claims at a time', values.arenaSize, '1G');
