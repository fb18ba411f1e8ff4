/** Above what a node takes for a stall, as the manual asks of anything that moves an address. */
const PATIENCE_MS = 2000;

/**
 * A hard mount whose server address moves. A call that gets no answer is sent again, under its XID, to whichever
 * node is next. The node that it left is not told, as when an address is taken from it.
 */
export class RoamingMount {
  #xid = 0;
  #machine;

  constructor(sim, address) {
    Object.assign(this, { sim, address });
  }

  nextXid() {
    return ++this.#xid;
  }

  async call(message) {
    const { sim } = this;
    const { random, scheduler } = sim;
    if (!this.#machine || random.chance(sim.roaming)) this.#machine = random.pick(sim.machines);
    for (;;) {
      const { reply, close } = await this.#send(this.#machine.process, message);
      if (reply) return reply;
      sim.count('retransmissions');
      const left = this.#machine;
      this.#machine = random.pick(sim.machines.filter((machine) => machine !== left));
      if (random.chance(0.3)) close();
      await scheduler.sleep(random.between(1, 100));
    }
  }

  #send(process, message) {
    const { sim, address } = this;
    const { scheduler, random } = sim;
    const hop = () => random.between(0.05, 0.5);
    return new Promise((resolve) => {
      if (!process) return resolve({ close() {} });
      const { actor, listener } = process;
      const close = () => scheduler.after(hop(), () => connection.close(), actor);
      const giveUp = () => resolve({ close });
      const connection = {
        inbox: [message],
        isClosed: false,
        peer: { address, port: 700, isGone: () => connection.isClosed },
        reply(reply) {
          if (!listener.connections.delete(connection)) return;
          scheduler.after(hop(), sim.fault('lost NFS replies', 0.02) ? giveUp : () => resolve({ reply }));
        },
        close() {
          connection.isClosed = true;
          listener.connections.delete(connection);
          scheduler.after(hop(), giveUp);
        },
      };
      listener.connections.add(connection);
      scheduler.after(hop(), () => listener.pump(connection), actor);
      scheduler.after(random.between(PATIENCE_MS, 2 * PATIENCE_MS), giveUp);
    });
  }
}
