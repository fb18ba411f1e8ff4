import assert from 'node:assert';
import type { NbdTarget } from '../nbd/client-handshake.js';
import { NbdClient } from '../nbd/client.js';
import { Disconnected, ExportFlag } from '../nbd/protocol.js';
import type { Runtime } from '../runtime/runtime.js';
import { BLOCK_BYTES, blockCeil, blockFloor } from './blocks.js';
import type { Blocks } from './device.js';

/** An NBD export as a device, for as long as one connection lasts. */
export class NbdDevice implements Blocks {
  readonly sizeBytes: number;

  private constructor(readonly client: NbdClient) {
    this.sizeBytes = blockFloor(client.info.sizeBytes);
  }

  /** Refuses an export that could not keep a filesystem safe. */
  static async connect(runtime: Runtime, target: NbdTarget): Promise<NbdDevice> {
    const client = await NbdClient.connect(runtime, target);
    const { flags, leastBlockBytes, mostPayloadBytes } = client.info;
    const flaw =
      (!(flags & (ExportFlag.flush | ExportFlag.readOnly)) && 'the server cannot flush') ||
      (BLOCK_BYTES % leastBlockBytes !== 0 && `its blocks of ${leastBlockBytes} bytes do not divide ${BLOCK_BYTES}`) ||
      (mostPayloadBytes < leastBlockBytes && 'the server takes less than one block at a time');
    if (!flaw) return new NbdDevice(client);
    await client.close();
    throw new Disconnected(flaw);
  }

  async read(offsetBytes: number, target: Buffer): Promise<void> {
    const start = blockFloor(offsetBytes);
    const length = blockCeil(offsetBytes + target.length) - start;
    const blocks = length === target.length ? target : Buffer.allocUnsafe(length);
    await this.client.read(start, blocks);
    if (blocks !== target) blocks.copy(target, 0, offsetBytes - start);
  }

  async write(offsetBytes: number, data: Buffer): Promise<void> {
    const length = blockCeil(data.length);
    assert(offsetBytes % BLOCK_BYTES === 0);
    await this.client.write(offsetBytes, length === data.length ? data : Buffer.concat([data], length));
  }

  flush(): Promise<void> {
    return this.client.flush();
  }

  close(): Promise<void> {
    return this.client.close();
  }
}
