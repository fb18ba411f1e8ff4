/** Runs the tasks of one key in the order in which they came, and those of different keys side by side. */
export class Queues<K> {
  private readonly tails = new Map<K, Promise<unknown>>();

  run<T>(key: K, task: () => Promise<T>): Promise<T> {
    const result = this.tails.get(key)?.then(task) ?? task();
    const leave = (): void => {
      if (this.tails.get(key) === tail) this.tails.delete(key);
    };
    const tail: Promise<unknown> = result.then(leave, leave);
    this.tails.set(key, tail);
    return result;
  }
}
