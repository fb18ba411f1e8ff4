import type { Runtime } from '../runtime/runtime.js';
import { noneIfFailed, openDatagrams, openStream, type Line } from './client.js';
import { findPort, Portmap, PORTMAP, PORTMAP_PORT, readMapping, writeMapping, type Mapping } from './portmap.js';

/** Here rpcbind learns who calls, and lets each user remove its own entries, and root any. */
const SOCKET = '/run/rpcbind.sock';
const VERSION = 3;
const LOOPBACK = '127.0.0.1';
/** The first that is free will do. No service has them assigned. */
const PRIVILEGED_PORTS = [814, 815, 816, 817, 818, 819];

/** One connection to the rpcbind of this host. */
export class Rpcbind {
  private constructor(private readonly line: Line) {}

  static async use<T>(runtime: Runtime, work: (rpcbind: Rpcbind) => Promise<T>): Promise<T> {
    return (await openStream(runtime, { path: SOCKET })).during((line) => work(new Rpcbind(line)));
  }

  /**
   * Removes an entry of root's, such as the kernel's. rpcbind allows that to a privileged port on loopback, so the
   * right to bind one is enough. False without that right.
   */
  static async unsetPrivileged(runtime: Runtime, mapping: Mapping): Promise<boolean> {
    const to = { host: LOOPBACK, port: PORTMAP_PORT };
    for (const port of PRIVILEGED_PORTS) {
      const line = await openDatagrams(runtime, { host: LOOPBACK, port }, to).catch(noneIfFailed);
      if (line) return line.during(() => new Rpcbind(line).unset(mapping));
    }
    return false;
  }

  dump(): Promise<Mapping[]> {
    return this.line.call({
      program: PORTMAP,
      version: VERSION,
      procedure: Portmap.dump,
      write: () => undefined,
      read(result) {
        const mappings: Mapping[] = [];
        while (result.bool()) mappings.push(readMapping(result));
        return mappings;
      },
    });
  }

  /** Unlike `dump`, this has rpcbind drop an entry whose server has died. 0 if there is none. */
  tcpPort({ program, version }: Mapping): Promise<number> {
    return findPort(this.line, LOOPBACK, program, version, 'tcp');
  }

  /** False if another server has the place. */
  set(mapping: Mapping): Promise<boolean> {
    return this.change(Portmap.set, mapping);
  }

  unset(mapping: Mapping): Promise<boolean> {
    return this.change(Portmap.unset, mapping);
  }

  private change(procedure: number, mapping: Mapping): Promise<boolean> {
    return this.line.call({
      program: PORTMAP,
      version: VERSION,
      procedure,
      write: (args) => writeMapping(args, mapping),
      read: (result) => result.bool(),
    });
  }
}
