import type { Command } from 'commander';
import { confirmCutOff, expel, fenceOf } from '../../cluster/manual-fence.js';
import * as keys from '../../meta/keys.js';
import { Refusal } from '../../runtime/refusal.js';
import * as values from '../values.js';
import { timeoutOption, visiting } from './access.js';
import { examples, reporting } from './command.js';
import { counted } from './output.js';

const WARNING = `
Give --confirm only once the node's host is off, or cut off from the device.
If its old process can still write, it will overwrite other files' data.`;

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
      const freedArenas = confirm ? await confirmCutOff(visit, node) : [];
      const quarantinedArenas = fenceOf(cache, node)?.arenas ?? [];
      const isMember = cache.table(keys.MEMBERS).get(keys.membership(node)) !== undefined;
      const lines = [
        confirm && `Freed ${counted(freedArenas.length, 'arena')} of node ${node}.`,
        !confirm &&
          (fencedGeneration
            ? `Fenced generation ${fencedGeneration} of node ${node}.`
            : `Node ${node} had been fenced, or had left.`),
        quarantinedArenas.length > 0 &&
          `It has ${counted(quarantinedArenas.length, 'arena')} in quarantine, until it returns or --confirm is given.`,
        isMember && 'A later run of it is a member, and keeps its own arenas.',
      ];
      return {
        json: { node, fencedGeneration, freedArenas, quarantinedArenas, isMember },
        text: lines.filter(Boolean).join('\n'),
      };
    }),
  );
}
