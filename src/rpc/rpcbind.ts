import type { Runtime } from '../runtime/runtime.js';
import { openStream, type Line } from './client.js';
import { findPort, Portmap, PORTMAP, readMapping, writeMapping, type Mapping } from './portmap.js';

/** Only here does rpcbind learn who calls, and let root replace the kernel's entries. */
const SOCKET = '/run/rpcbind.sock';
const VERSION = 3;

/** One connection to the rpcbind of this host. */
export class Rpcbind {
  private constructor(private readonly line: Line) {}

  static async use<T>(runtime: Runtime, work: (rpcbind: Rpcbind) => Promise<T>): Promise<T> {
    return (await openStream(runtime, { path: SOCKET })).during((line) => work(new Rpcbind(line)));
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
    return findPort(this.line, '127.0.0.1', program, version, 'tcp');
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
