import assert from 'node:assert';

const WASM_PAGE_BYTES = 65_536;

declare const WebAssembly: { Memory: new (pages: { initial: number; maximum: number }) => { buffer: ArrayBuffer } };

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
    this.idle = Array.from({ length: count }, (_, index) => Buffer.from(buffer, index * bufferBytes, bufferBytes));
  }

  /** Lends a buffer, with whatever it last held, once one is free. `use` must not borrow another. */
  async lend(use: (buffer: Buffer) => Promise<void>): Promise<void> {
    const buffer = this.idle.pop() ?? (await new Promise<Buffer>((resolve) => this.waiting.push(resolve)));
    try {
      await use(buffer);
    } finally {
      const next = this.waiting.shift();
      if (next) next(buffer);
      else this.idle.push(buffer);
    }
  }
}
