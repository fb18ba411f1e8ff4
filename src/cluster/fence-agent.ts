import { execFile } from 'node:child_process';
import { printable } from '../runtime/printable.js';
import { Refusal } from '../runtime/refusal.js';
import type { Fencer } from './fencing.js';
import type { KnownRun } from './runs.js';

/** A timeout is a failure: it confirms nothing. */
const TIMEOUT_MS = 120_000;
const OPTION = /^(?:([^:=\s]+):)?([A-Za-z_][\w.-]*)=(.*)$/;

interface AgentOption {
  /** Undefined if it is for every node. */
  readonly node: string | undefined;
  readonly line: string;
}

/** A ClusterLabs fence agent. It takes `name=value` lines on standard input, and exits with 0 once it has verified. */
export class FenceAgent implements Fencer {
  private readonly options: readonly AgentOption[];

  /** Each option is `name=value`, or `NODE:name=value` to give it only when that node is fenced. */
  constructor(
    private readonly program: string,
    options: readonly string[],
  ) {
    this.options = options.map((text) => {
      const [, node, name, value] = OPTION.exec(text) ?? [];
      // The text may hold a password, so it is not shown.
      if (!name) throw new Refusal('a --fence-option must be NAME=VALUE or NODE:NAME=VALUE, on one line');
      if (/^(action|option)$/i.test(name) && !/^(off|reboot)$/i.test(value!))
        throw new Refusal('a fence action must be off or reboot');
      return { node, line: `${name}=${value}` };
    });
  }

  /** Fails now, and not when a node has died, if the agent cannot be run. */
  async check(): Promise<void> {
    await this.call(['action=metadata']).catch((error: Error) => {
      throw new Refusal(`cannot run the fence agent: ${error.message}`);
    });
  }

  async cutOff({ node, record }: KnownRun, signal: AbortSignal): Promise<boolean> {
    const given = (which: string | undefined): string[] =>
      this.options.filter((option) => option.node === which).map(({ line }) => line);
    // Of two lines with one name, the agent takes the later.
    await this.call(['action=off', `nodename=${node}`, `port=${node}`, ...given(undefined), ...given(node)], signal);
    // Switching a machine off does not recall what it has sent to an NBD server.
    return !record?.nbd;
  }

  private call(lines: readonly string[], signal?: AbortSignal): Promise<void> {
    return new Promise((resolve, reject) => {
      const agent = execFile(
        this.program,
        [],
        { timeout: TIMEOUT_MS, killSignal: 'SIGKILL', signal },
        (error, _, stderr) => {
          if (!error) return resolve();
          const said = printable(stderr.trim().split('\n').at(-1) ?? '');
          reject(new Error(`${this.program} failed (${error.code ?? error.signal})${said && `: ${said}`}`));
        },
      );
      // An agent that exits without reading is judged by its status.
      agent.stdin!.on('error', () => undefined).end(`${lines.join('\n')}\n`);
    });
  }
}
