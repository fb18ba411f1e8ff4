import type { Filesystem } from '../fs/filesystem.js';
import type { Hold } from '../fs/open-files.js';
import type { Cache } from '../meta/cache/cache.js';
import { FsError } from '../meta/fs-error.js';
import type { Ino, Name } from '../meta/keys.js';
import { OptionRefused, Refused } from '../nbd/protocol.js';
import type { Catalog, Client, Volume } from '../nbd/volume.js';
import { printable } from '../runtime/refusal.js';
import { inBackground, type Runtime } from '../runtime/runtime.js';
import { repeat } from '../runtime/waiting.js';
import { FileVolume } from './file-volume.js';

const PULSE_MS = 250;
const STALLED_MS = 1500;

export interface FileExport {
  readonly name: string;
  readonly path: readonly Name[];
  readonly readOnly: boolean;
}

/** The connections of an export have one file open between them, whatever becomes of its name meanwhile. */
interface OpenExport {
  readonly hold: Promise<Hold>;
  connections: number;
}

/** The files that one run of a node serves as disks. */
export class FileExports implements Catalog {
  readonly names: readonly string[];
  private readonly opened = new Map<FileExport, OpenExport>();
  private readonly volumes = new Set<FileVolume>();
  /** When this node last set out to catch up with etcd, and did. */
  private upToDateMs = -Infinity;

  constructor(
    private readonly runtime: Runtime,
    private readonly fs: Filesystem,
    private readonly cache: Cache,
    private readonly exports: readonly FileExport[],
  ) {
    this.names = exports.map(({ name }) => name);
    fs.openFiles.onForeignWriter((ino) => this.dropIfStalled(ino));
    inBackground(repeat(runtime, PULSE_MS, () => (this.volumes.size > 0 ? this.catchUp() : undefined)));
  }

  async open(name: string, client: Client): Promise<Volume> {
    const found = this.exports.find((each) => each.name === name);
    if (!found) throw new OptionRefused(Refused.unknown, 'there is no export of that name');
    const description = printable(`/${found.path.join('/')}`);
    await this.catchUp();
    const open = this.opened.get(found) ?? { hold: this.fs.openFiles.hold(found.path), connections: 0 };
    this.opened.set(found, open);
    open.connections++;
    try {
      const hold = await open.hold;
      const { size } = await this.fs.attributes.get(hold.ino);
      const close = (): Promise<void> => (this.volumes.delete(volume), this.leave(found, open));
      const opening = { hold, client, sizeBytes: size, readOnly: found.readOnly, description, close };
      const volume: FileVolume = new FileVolume(this.runtime.clock, this.fs, opening);
      this.volumes.add(volume);
      return volume;
    } catch (error) {
      await this.leave(found, open);
      if (!(error instanceof FsError)) throw error;
      throw new OptionRefused(Refused.unknown, `cannot open ${description} as a regular file: ${error.message}`);
    }
  }

  private async leave(found: FileExport, open: OpenExport): Promise<void> {
    if (--open.connections > 0) return;
    this.opened.delete(found);
    await (await open.hold.catch(() => undefined))?.release();
  }

  private async catchUp(): Promise<void> {
    const sentMs = this.runtime.clock.monotonicMs();
    await this.cache.barrier();
    this.upToDateMs = sentMs;
  }

  /**
   * A client that gave up on this node goes on through another. The writes that it left here, in a socket or half
   * done, must not land on its newer ones.
   */
  private dropIfStalled(ino: Ino): void {
    const nowMs = this.runtime.clock.monotonicMs();
    for (const { opening, busySinceMs, readOnly } of this.volumes) {
      if (opening.hold.ino === ino && !readOnly && nowMs - Math.min(this.upToDateMs, busySinceMs) > STALLED_MS)
        void opening.client.cutOff('it sat through a stall, and the file is now written through another node');
    }
  }
}
