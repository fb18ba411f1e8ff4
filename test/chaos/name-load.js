import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { findUnexplainedName } from './name-model.js';

/** So few that clients keep running into each other. */
const NAMES = ['a', 'b', 'c'];
/** Then the clients move to a new tree, which keeps each small enough to search. */
const CALLS_PER_TREE = 500;

/** Clients that race to change the same names. Their calls are judged afterwards, a tree at a time. */
export class NameLoad {
  #trees = [];
  #current;

  constructor(chaos, directory) {
    Object.assign(this, { chaos, directory });
  }

  async work(client) {
    const { random } = this.chaos;
    while (!this.chaos.isCalm) {
      const tree = await this.#tree(client);
      const directory = () => (random.chance(0.6) ? tree.root : random.pick(tree.directories.slice(-3)));
      const place = () => [directory(), random.pick(NAMES)];
      const file = random.pick(tree.files.slice(-3));
      const [procedure, ...args] = random.pick([
        ...['create', 'create', 'mkdir', 'remove', 'remove', 'rmdir', 'lookup'].map((name) => [name, ...place()]),
        ['rename', ...place(), ...place()],
        ['readdir', directory()],
        ['getattr', file ?? directory()],
        file ? ['link', file, ...place()] : ['getattr', directory()],
      ]);
      const call = await client.call(procedure, args);
      tree.calls.push(call);
      if (call.status === 'OK' && procedure === 'mkdir') tree.directories.push(call.handle);
      if (call.status === 'OK' && procedure === 'create') tree.files.push(call.handle);
      await sleep(random.between(0, 30));
    }
  }

  /** Reads what is left of every tree, as the last calls of its history, and judges that. */
  async verify(client) {
    for (const tree of this.#trees) {
      await this.#survey(client, tree, tree.root);
      const call = findUnexplainedName(tree.root, tree.calls);
      assert(!call, `promises 1, 2 and 5: this call is not linearizable: ${JSON.stringify(call)}`);
      this.chaos.history.count('calls found linearizable', tree.calls.length);
    }
  }

  async #survey(client, tree, directory) {
    for (const name of NAMES) {
      const found = await client.call('lookup', [directory, name]);
      tree.calls.push(found);
      if (tree.directories.includes(found.handle)) await this.#survey(client, tree, found.handle);
    }
  }

  async #tree(client) {
    const current = this.#current;
    const tree = await current;
    if (tree && tree.calls.length < CALLS_PER_TREE) return tree;
    if (this.#current === current) this.#current = this.#plant(client);
    return this.#current;
  }

  async #plant(client) {
    const root = await client.make('mkdir', this.directory, `tree${this.#trees.length}`);
    this.#trees.push({ root, directories: [root], files: [], calls: [] });
    return this.#trees.at(-1);
  }
}
