import type { Export } from '../nfs/exports.js';
import { Handles } from '../nfs/handles.js';
import { MountProgram } from '../nfs/mount-program.js';
import { NfsProgram } from '../nfs/nfs-program.js';
import { RpcServer } from '../rpc/server.js';
import type { Address } from '../runtime/network.js';
import type { Runtime } from '../runtime/runtime.js';
import type { Run } from './run.js';
import type { Service } from './service.js';

export interface NfsOptions {
  readonly listen: Address;
  readonly exports: readonly Export[];
}

/** NFS and MOUNT, on one port. */
export class NfsService implements Service {
  readonly server: RpcServer;

  constructor(
    private readonly runtime: Runtime,
    private readonly options: NfsOptions,
  ) {
    this.server = new RpcServer(runtime);
  }

  /** Resolves to the address bound. */
  listen(): Promise<Address> {
    return this.server.listen(this.options.listen);
  }

  serve({ fs, store: { format } }: Run): void {
    const { log } = this.runtime;
    const { exports } = this.options;
    const handles = new Handles(format.secret, exports);
    this.server.serve([new NfsProgram(log, fs, handles, format), new MountProgram(log, fs, handles, exports)]);
  }

  drain(): Promise<void> {
    return this.server.drain();
  }

  hangUp(): void {
    this.server.hangUp();
  }

  close(): void {
    this.server.close();
  }
}
