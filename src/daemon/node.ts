import { Refusal } from '../runtime/refusal.js';
import { Ended, lifetimeWithin, type Lifetime, type Runtime } from '../runtime/runtime.js';
import { ending } from '../runtime/waiting.js';
import { SERVING } from './readiness.js';
import { startRun, type NodeParts, type Run } from './run.js';
import type { Service } from './service.js';

/** Serves one run after another. A run that loses its place in the cluster is dropped, and the node joins anew. */
export class Node {
  constructor(
    private readonly runtime: Runtime,
    private readonly parts: NodeParts,
    private readonly services: readonly Service[],
  ) {}

  /** Returns once `stop` has aborted, or the node was drained, and it has left cleanly. */
  async serve(stop: AbortSignal): Promise<void> {
    while (!stop.aborted) {
      const lifetime = lifetimeWithin(this.runtime);
      let run: Run | undefined;
      try {
        run = await this.start(lifetime, stop);
        return await this.serveRun(run, stop);
      } catch (error) {
        this.runtime.signal.throwIfAborted();
        if (!(error instanceof Ended)) throw error;
        if (run && (stop.aborted || run.draining.aborted))
          throw new Refusal(`could not publish and leave: ${error.message}`);
        if (stop.aborted) return;
        this.runtime.log.warn({ cause: error.message }, 'fenced itself; joining again');
        this.runtime.meter.count('selfFenced');
      } finally {
        lifetime.end('it stopped');
        for (const service of this.services) service.hangUp();
        // The next run takes this one's arenas back, so no write of this one may still be on its way.
        await run?.fs.disk.drain();
      }
    }
  }

  /** Until it serves, a run has nothing to publish, so a stop just ends it. */
  private async start(lifetime: Lifetime, stop: AbortSignal): Promise<Run> {
    const giveUp = (): void => lifetime.end('it was stopped');
    stop.addEventListener('abort', giveUp);
    try {
      return await startRun(lifetime, this.parts);
    } finally {
      stop.removeEventListener('abort', giveUp);
    }
  }

  private async serveRun(run: Run, stop: AbortSignal): Promise<void> {
    const { lifetime, store, lease, draining, leave } = run;
    const { services, parts } = this;
    const { log } = this.runtime;
    lifetime.signal.throwIfAborted();
    for (const service of services) service.serve(run);
    log.info({ address: parts.address, generation: store.writer.generation }, SERVING);
    await ending(stop, draining, lifetime.signal);
    lifetime.signal.throwIfAborted();
    if (draining.aborted) log.info('asked to drain');
    const left = Promise.all([lease.retire(), ...services.map((service) => service.drain())]).then(leave);
    await Promise.race([left, ending(lifetime.signal).then(() => lifetime.signal.throwIfAborted())]);
    log.info('left the cluster');
  }
}
