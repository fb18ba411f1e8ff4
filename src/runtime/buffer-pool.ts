import assert from 'node:assert';

const WASM_PAGE_BYTES = 65_536;
export const ALIGNMENT_BYTES = 4096;

declare const WebAssembly: { Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer } };

const alignedMemories = new WeakSet<ArrayBufferLike>();

/** Whether `data` is whole pages of some pool's buffer, and so can go to or from a device as it is. */
export const isAligned = (data: Buffer): boolean =>
  data.length % ALIGNMENT_BYTES === 0 && data.byteOffset % ALIGNMENT_BYTES === 0 && alignedMemories.has(data.buffer);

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
