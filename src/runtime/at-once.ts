import { allFinished } from './waiting.js';

/** Works through `items`, `width` at a time. */
export async function eachAtOnce<T>(
  items: readonly T[],
  width: number,
  work: (item: T) => Promise<unknown>,
): Promise<void> {
  let next = 0;
  const worker = async (): Promise<void> => {
    while (next < items.length) await work(items[next++]!);
  };
  await allFinished(Array.from({ length: width }, worker));
}
