import type { Command } from 'commander';
import { linuxHost } from '../../cluster/host.js';
import { confirmCutOff, expel, fenceOf } from '../../cluster/manual-fence.js';
import * as keys from '../../meta/keys.js';
import { Refusal } from '../../runtime/refusal.js';
import * as values from '../values.js';
import { timeoutOption, visiting } from './access.js';
import { examples, reporting } from './command.js';
import { counted } from './output.js';

const WARNING = `
Give --confirm only once the node's host is off, or cut off from the device.
If its old process, or an NBD server that holds its requests, can still write,
it will overwrite other files' data.`;

export function defineFence(command: Command): void {
  command
    .description("end a node's membership and have the others fence it, or free its quarantined arenas")
    .argument('<node>', "the node's ID", values.nodeId)
    .option('--confirm', 'vouch that its past runs cannot reach the device, and free their arenas')
    .addOption(timeoutOption('3m'))
    .addHelpText('after', WARNING);
  examples(command, 'fence b', 'fence b --confirm');
  reporting(command, (context) =>
    visiting(context, async (visit) => {
      const node = command.processedArgs[0] as string;
      const { confirm, timeout } = command.opts<{ confirm?: true; timeout: number }>();
      const { cache } = visit.store;
      if (!cache.table(keys.GENERATIONS).get(keys.generation(node)))
        throw new Refusal(`there has never been a node ${node}`);
      context.progress.show(`Fencing ${node}`);
      const fencedGeneration = (!confirm && (await expel(visit, node, timeout))) || null;
      const freedArenas = confirm ? await confirmCutOff(visit, node, await linuxHost()) : [];
      const quarantinedArenas = fenceOf(cache, node)?.arenas ?? [];
      const isMember = cache.table(keys.MEMBERS).get(keys.membership(node)) !== undefined;
      const lines = [
        confirm && `Freed ${counted(freedArenas.length, 'arena')} of node ${node}.`,
        !confirm &&
          (fencedGeneration
            ? `Fenced generation ${fencedGeneration} of node ${node}.`
            : `Node ${node} had been fenced, or had left.`),
        isMember && 'It has joined again, as a new run.',
        quarantinedArenas.length > 0 &&
          `It has ${counted(quarantinedArenas.length, 'arena')} in quarantine, for it to take back or for --confirm to free.`,
      ];
      return {
        json: { node, fencedGeneration, freedArenas, quarantinedArenas, isMember },
        text: lines.filter(Boolean).join('\n'),
      };
    }),
  );
}
