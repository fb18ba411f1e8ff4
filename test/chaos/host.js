import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { openSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { shell } from '../kernel/guest.js';
import { cleanup } from '../support/system.js';

/** No host has this, so frames sent to it vanish. */
const NOWHERE = '02:00:00:00:00:00';

/** A network namespace on the guests' bridge, with one program that is started again whenever it ends. */
export class Host {
  #child;
  #holds = 0;

  constructor(t, name, number, log) {
    Object.assign(this, { t, name, log, address: `192.0.2.${number}`, link: `guest${name}` });
  }

  async plugIn() {
    const { name, link, address } = this;
    await shell(
      this.t,
      `ip netns add ${name}
      ip link add name ${link} type veth peer name eth0 netns ${name} && ip link set ${link} master guestbr up
      ip -n ${name} addr add ${address}/24 dev eth0 && ip -n ${name} link set eth0 up && ip -n ${name} link set lo up`,
    );
  }

  /** Never resolves. It fails if the program ends as it should not, by the judgement of `isExpected(status)`. */
  async supervise(command, isExpected) {
    const output = openSync(this.log, 'a');
    cleanup(this.t, () => (this.#holds++, this.#stop('SIGKILL')));
    for (; ; await sleep(100, undefined, { ref: false })) {
      if (this.#holds > 0) continue;
      const args = ['--pdeathsig', 'KILL', '--', 'ip', 'netns', 'exec', this.name, ...command];
      this.#child = spawn('setpriv', args, { stdio: ['ignore', output, output] });
      const [status, signal] = await once(this.#child, 'exit');
      this.#child = undefined;
      assert((signal && this.#holds > 0) || isExpected(status), `${this.name} ended with ${status ?? signal}`);
    }
  }

  /** Keeps the program down until `meanwhile` is done. */
  async down(signal, meanwhile) {
    this.#holds++;
    await this.#stop(signal);
    await meanwhile();
    this.#holds--;
  }

  async frozen(meanwhile) {
    const child = this.#child;
    child?.kill('SIGSTOP');
    await meanwhile();
    child?.kill('SIGCONT');
  }

  isolated(meanwhile) {
    return this.#between(`ip link set ${this.link} nomaster`, meanwhile, `ip link set ${this.link} master guestbr`);
  }

  /** What it sends to `others` is lost. What they send still arrives. */
  unheardBy(others, meanwhile) {
    const each = (command) => others.map(({ address }) => `ip -n ${this.name} neigh ${command(address)}`).join('\n');
    const cut = each((address) => `replace ${address} dev eth0 lladdr ${NOWHERE} nud permanent`);
    const mend = each((address) => `del ${address} dev eth0`);
    return this.#between(cut, meanwhile, mend);
  }

  /** What it sends queues for up to `delayMs` behind a slow link, and past that is dropped. */
  delayed(delayMs, meanwhile) {
    const qdisc = (verb) => `tc -n ${this.name} qdisc ${verb} dev eth0 root`;
    const slow = `${qdisc('add')} tbf rate 200kbit burst 2000 latency ${Math.round(delayMs)}ms`;
    return this.#between(slow, meanwhile, qdisc('del'));
  }

  async #between(before, meanwhile, after) {
    await shell(this.t, before);
    await meanwhile();
    await shell(this.t, after);
  }

  async #stop(signal) {
    const child = this.#child;
    if (child?.kill(signal)) await once(child, 'exit');
  }
}
