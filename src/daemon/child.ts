import { spawn, type ChildProcess } from 'node:child_process';
import { createInterface } from 'node:readline';

/** Variables that may name a real cluster's files, logins and fences. etcd cannot start on some processors without one. */
const OF_ANOTHER_CLUSTER = /^ETCD_(?!UNSUPPORTED_ARCH$)|^ETCFS_(CONFIG|ETCD_|DEVICE_|FENCE|EXPORTS)/;

/** A helper process. It is in its own group, so Ctrl-C leaves the order of stopping to us, and it dies with us. */
export class Child {
  /** Its exit status, or -1 after a signal. */
  readonly exited: Promise<number>;
  /** The last line of its standard error. */
  lastWords = '';
  private readonly process: ChildProcess;

  constructor(command: string, args: readonly string[], onLine: (line: string) => void) {
    this.process = spawn('setpriv', ['--pdeathsig', 'KILL', '--', command, ...args], {
      detached: true,
      env: Object.fromEntries(Object.entries(process.env).filter(([name]) => !OF_ANOTHER_CLUSTER.test(name))),
      stdio: ['ignore', 'ignore', 'pipe'],
    });
    this.process.on('error', (error) => (this.lastWords = `${error.message} (it is part of util-linux)`));
    this.exited = new Promise((resolve) => this.process.on('close', (status) => resolve(status ?? -1)));
    createInterface({ input: this.process.stderr! }).on('line', (line) => onLine((this.lastWords = line)));
  }

  get pid(): number | undefined {
    return this.process.pid;
  }

  stop(): Promise<number> {
    this.process.kill('SIGTERM');
    return this.exited;
  }
}
