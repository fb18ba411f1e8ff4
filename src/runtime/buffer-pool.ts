import assert from 'node:assert';
import { BLOCK_BYTES } from './blocks.js';

const WASM_PAGE_BYTES = 65_536;

declare const WebAssembly: { Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer } };

const alignedMemories = new WeakSet<ArrayBufferLike>();

/** Whether `data` is whole blocks of some pool's buffer, and so can go to a device as it is. */
export const isAligned = (data: Buffer): boolean =>
  alignedMemories.has(data.buffer) && data.byteOffset % BLOCK_BYTES === 0 && data.length % BLOCK_BYTES === 0;

/** Equal buffers that `O_DIRECT` accepts. A plain `Buffer` is not page-aligned; WebAssembly's memory is. */
export class BufferPool {
  private readonly idle: Buffer[];
  private readonly waiting: ((buffer: Buffer) => void)[] = [];

  constructor(
    readonly bufferBytes: number,
    count: number,
  ) {
    assert(bufferBytes % WASM_PAGE_BYTES === 0);
    const pages = (bufferBytes * count) / WASM_PAGE_BYTES;
    const { buffer } = new WebAssembly.Memory({ initial: pages, maximum: pages });
    alignedMemories.add(buffer);
    this.idle = Array.from({ length: count }, (_, index) => Buffer.from(buffer, index * bufferBytes, bufferBytes));
  }

  /** Lends a buffer, with whatever it last held, once one is free. `use` must not borrow another. */
  async lend(use: (buffer: Buffer) => Promise<void>): Promise<void> {
    const buffer = this.takeIfIdle() ?? (await new Promise<Buffer>((resolve) => this.waiting.push(resolve)));
    try {
      await use(buffer);
    } finally {
      this.giveBack(buffer);
    }
  }

  takeIfIdle(): Buffer | undefined {
    return this.idle.pop();
  }

  giveBack(buffer: Buffer): void {
    const next = this.waiting.shift();
    if (next) next(buffer);
    else this.idle.push(buffer);
  }
}
