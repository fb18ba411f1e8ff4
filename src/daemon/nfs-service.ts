import { Admission } from '../nfs/admission.js';
import { ExportTable } from '../nfs/export-table.js';
import type { Export } from '../nfs/exports.js';
import { Handles } from '../nfs/handles.js';
import { MountProgram } from '../nfs/mount-program.js';
import { NfsProgram } from '../nfs/nfs-program.js';
import { ServerGroups } from '../nfs/server-groups.js';
import { RpcServer } from '../rpc/server.js';
import type { Address } from '../runtime/network.js';
import { Refusal } from '../runtime/refusal.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import type { Run } from './run.js';
import type { Service } from './service.js';

export interface NfsOptions {
  readonly listen: Address;
  readonly exports: readonly Export[];
  readonly loadExports: () => Promise<readonly Export[]>;
  /** Each item is a request to load them again. */
  readonly reloads: AsyncIterator<unknown>;
  /** Who says which groups a user is in. */
  readonly groups: 'client' | 'server';
}

/** NFS and MOUNT, on one port. */
export class NfsService implements Service {
  readonly server: RpcServer;
  private readonly exports: ExportTable;
  private readonly groups: ServerGroups | undefined;

  constructor(
    private readonly runtime: Runtime,
    private readonly options: NfsOptions,
  ) {
    this.server = new RpcServer(runtime);
    this.exports = new ExportTable(runtime);
    this.groups = options.groups === 'server' ? new ServerGroups(runtime) : undefined;
    inBackground(this.exports.replace(options.exports));
  }

  /** Resolves to the address bound. */
  listen(): Promise<Address> {
    inBackground(this.reloadExports());
    return this.server.listen(this.options.listen);
  }

  serve({ fs, store: { format } }: Run): void {
    const { log, clock } = this.runtime;
    const admission = new Admission(clock, fs, new Handles(format.secret), this.exports, this.groups);
    this.server.serve([new NfsProgram(log, admission, format), new MountProgram(log, admission)]);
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

  private async reloadExports(): Promise<void> {
    const { log } = this.runtime;
    while (!(await this.options.reloads.next()).done) {
      try {
        inBackground(this.exports.replace(await this.options.loadExports()));
        log.info({ exports: this.exports.all.length }, 'reloaded the exports');
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        log.error({ cause: error.message }, 'kept the old exports');
      }
    }
  }
}
