import { deferred, type Deferred } from './waiting.js';

/**
 * Shares a task among its callers, one round at a time. A caller always gets a round that began after its call,
 * which is what makes one barrier, flush or publication good for all who wait.
 */
export class Rounds<T> {
  private next: Deferred<T> | undefined;
  private running = false;

  constructor(private readonly task: () => Promise<T>) {}

  join(): Promise<T> {
    this.next ??= deferred();
    if (!this.running) {
      this.running = true;
      queueMicrotask(() => void this.run());
    }
    return this.next.promise;
  }

  private async run(): Promise<void> {
    for (let round = this.next; round; round = this.next) {
      this.next = undefined;
      await this.task().then(round.resolve, round.reject);
    }
    this.running = false;
  }
}
