import { EventEmitter } from 'node:events';
import { Readable } from 'node:stream';

/** The node's end of an NBD connection. A client sends one request at a time, so nothing needs holding back. */
class NodeEnd extends EventEmitter {
  destroyed = false;

  constructor(sim, process, remoteAddress) {
    super();
    const hop = () => sim.random.between(0.05, 0.5);
    Object.assign(this, { process, remoteAddress });
    this.toNode = sim.scheduler.channel(process.actor, hop);
    this.toClient = sim.scheduler.channel(sim.scheduler.world, hop);
    this.client = Object.assign(new Readable({ read() {} }), {
      setNoDelay: () => this.client,
      write: (bytes) => this.toNode(() => this.destroyed || this.emit('data', bytes)),
      hangUp: () => this.toNode(() => this.destroy()),
    });
  }

  write(bytes, sent) {
    const copy = Buffer.from(bytes);
    if (!this.destroyed) this.toClient(() => this.client.push(copy));
    if (sent) queueMicrotask(sent);
  }

  reset() {
    this.process.sockets.delete(this);
    this.toClient(() => this.client.destroy());
  }

  destroy() {
    if (this.destroyed) return;
    this.destroyed = true;
    this.reset();
    this.toNode(() => this.emit('close'));
  }

  destroySoon() {
    this.destroy();
  }

  cork() {}

  uncork() {}

  resume() {}
}

/** Gives the client's end of a new connection. Its `destroy` tells the node nothing, and its `hangUp` does. */
export function connectNbd(sim, process, address) {
  const end = new NodeEnd(sim, process, address);
  process.sockets.add(end);
  end.toNode(() => process.nbd.accept(end));
  return end.client;
}
