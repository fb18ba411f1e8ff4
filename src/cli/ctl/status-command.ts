import type { Command } from 'commander';
import { totalOf } from '../../check/scrub-summary.js';
import { spaceUsage, type SpaceUsage } from '../../check/space-usage.js';
import { listFences, type Fence } from '../../cluster/manual-fence.js';
import { listMembers, type Member } from '../../cluster/members.js';
import { etcdQuotaBytes } from '../../cluster/runs.js';
import type { MemberHealth } from '../../etcd/client.js';
import { patiently } from '../../etcd/patience.js';
import { isNearlyFull } from '../../meta/history.js';
import { printable } from '../../runtime/printable.js';
import { cacheOf, reading } from './access.js';
import { examples, reporting, type Context } from './command.js';
import { membersTable } from './members-command.js';
import { bar, columns, counted, size, table } from './output.js';
import { scrubLine, scrubState, type ScrubState } from './scrub-command.js';

const LEAST_FREE_SHARE = 0.1;

interface Status {
  readonly uuid: string;
  readonly etcd: {
    readonly members: readonly MemberHealth[];
    /** Of the fullest member. */
    readonly usedBytes: number;
    /** As the running nodes were told it. */
    readonly quotaBytes: number | null;
  };
  readonly nodes: readonly Member[];
  readonly fences: readonly Fence[];
  readonly space: Omit<SpaceUsage, 'arenas'>;
  readonly scrub: ScrubState;
}

export function defineStatus(command: Command): void {
  command.description('show etcd, the nodes, space, fences and the last scrub; the status is 2 if any needs care');
  examples(command, 'status', "--json status | jq -r '.problems[]'");
  reporting(command, async (context) => {
    const status = await statusOf(context);
    const problems = [...problemsOf(status)];
    return { json: { ...status, problems }, text: textOf(status, problems), isTrouble: problems.length > 0 };
  });
}

async function statusOf(context: Context): Promise<Status> {
  const { runtime, etcd, format } = context;
  const [cache, members] = await Promise.all([cacheOf(context), etcd.health()]);
  const { totalBytes, usedBytes, freeBytes, quarantinedBytes } = await reading(
    context,
    'Adding up extents',
    (snapshot) => spaceUsage(snapshot, cache),
  );
  return {
    uuid: format.uuid,
    etcd: {
      members,
      usedBytes: Math.max(...members.map((member) => member.usedBytes ?? 0)),
      quotaBytes: etcdQuotaBytes(cache) ?? null,
    },
    nodes: await patiently(runtime, () => listMembers(etcd)),
    fences: listFences(cache),
    space: { totalBytes, usedBytes, freeBytes, quarantinedBytes },
    scrub: scrubState(cache),
  };
}

function* problemsOf({ etcd, nodes, fences, space, scrub }: Status): Generator<string> {
  for (const { endpoint, problems } of etcd.members)
    for (const problem of problems) yield `etcd at ${endpoint}: ${problem}`;
  if (isNearlyFull(etcd.usedBytes, etcd.quotaBytes ?? Infinity))
    yield 'etcd is nearly full, so new names and data are refused';
  if (space.freeBytes < space.totalBytes * LEAST_FREE_SHARE)
    yield `only ${size(space.freeBytes)} of the device is free`;
  if (nodes.length === 0) yield 'no node is running';
  for (const { node, state, fencer, arenas } of fences) {
    if (state === 'waiting') yield `node ${node} is gone, and has yet to be fenced`;
    else if (state === 'running') yield `node ${node} is being fenced by ${fencer}`;
    else yield `node ${node} has ${counted(arenas.length, 'arena')} in quarantine; see "etcfsctl fence --help"`;
  }
  const findings = scrub.last ? totalOf(scrub.last) : 0;
  if (findings > 0) yield `the last scrub had ${counted(findings, 'finding')}; run "etcfsctl fsck"`;
}

function textOf({ uuid, etcd, nodes, space, scrub }: Status, problems: readonly string[]): string {
  const { usedBytes, quotaBytes } = etcd;
  const inQuarantine = space.quarantinedBytes > 0 ? `, ${size(space.quarantinedBytes)} in quarantine` : '';
  const use = (used: number, total: number): string => `${bar(used, total)}  ${size(used)} of ${size(total)}`;
  const overview = columns([
    ['Filesystem', printable(uuid)],
    ['Space', `${use(space.usedBytes, space.totalBytes)}, ${size(space.freeBytes)} free${inQuarantine}`],
    ['etcd', quotaBytes ? use(usedBytes, quotaBytes) : `${size(usedBytes)}; no node is running to tell its quota`],
    ['Scrub', scrubLine(scrub)],
  ]);
  const members = etcd.members.map(({ endpoint, version, isLeader, fileBytes }) =>
    version === undefined
      ? [endpoint, 'silent', '-', '-']
      : [endpoint, isLeader ? 'leader' : 'follower', version, size(fileBytes!)],
  );
  const verdict = problems.map((problem) => `PROBLEM: ${printable(problem)}`).join('\n') || 'No problems.';
  return [overview, table(['ETCD', 'ROLE', 'VERSION', 'FILE'], members, ''), membersTable(nodes), verdict].join('\n\n');
}
