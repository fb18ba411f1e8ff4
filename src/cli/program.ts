import { createRequire } from 'node:module';
import { Command, type Option } from 'commander';
import { Refusal } from '../runtime/refusal.js';
import { addConfig, Setting } from './config.js';

/** An option that `ETCFS_` and its name in capitals, or a key in the config file, also sets. */
export function option<T>(
  flags: string,
  help: string,
  parse?: (text: string, earlier: T) => T,
  byDefault?: string,
): Option {
  const made = new Setting(flags, help);
  if (parse) made.argParser(parse);
  if (byDefault !== undefined) made.default(parse ? parse(byDefault, undefined as T) : byDefault, byDefault);
  return made;
}

/** Runs a command line. Whatever the operator must put right is one line on standard error, and status 1. */
export async function runProgram(name: string, description: string, define: (program: Command) => void): Promise<void> {
  const { version } = createRequire(import.meta.url)('../../package.json') as { version: string };
  const complain = (message: string): void => {
    const line = message.replace(/^error: /, '').replace(/\p{Cc}+/gu, ' ');
    process.stderr.write(`${name}: ${line.trim()}\n`);
  };
  const program = new Command(name)
    .description(description)
    .version(version)
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: complain });
  define(program);
  addConfig(program);
  try {
    await program.parseAsync();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    complain(error.message);
    process.exitCode = 1;
  }
  // Timers and sockets of work that was cut short may linger.
  process.stdout.write('', () => process.stderr.write('', () => process.exit()));
}
