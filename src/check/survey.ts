import type { Revision } from '../etcd/etcd.js';
import type { Format } from '../meta/format.js';
import type { KeyReader } from '../meta/key-reader.js';
import { INODE_COUNTER } from '../meta/keys.js';
import { checkAttached } from './attached-rules.js';
import { Census } from './census.js';
import { checkCluster } from './cluster-rules.js';
import { checkEntries } from './entry-rules.js';
import { ExtentRules } from './extent-rules.js';
import { Findings } from './finding.js';
import { checkInodes } from './inode-rules.js';
import { checkTree } from './tree-rules.js';

/** What bounds the memory of a survey, beside a bit for each block in use. */
export interface SurveyLimits {
  readonly inodesAtOnce: number;
  readonly findingsPerRule: number;
}

export interface Survey {
  readonly revision: Revision;
  readonly inodes: number;
  readonly keysRead: number;
  readonly findings: Findings;
}

/**
 * Applies every rule to the whole store. With a snapshot, it finds all that is wrong at that revision. With a reader
 * that moves on with etcd, it needs no history, and finds only true damage, but none in inodes that change meanwhile.
 */
export async function survey(reader: KeyReader, format: Format, limits: SurveyLimits): Promise<Survey> {
  const findings = new Findings(limits.findingsPerRule);
  const report = findings.add;
  const bounds = await checkCluster(reader, format, report);
  const pass = { reader, revision: bounds.revision, report };
  const extents = new ExtentRules(pass, bounds);
  let [inodes, highestIno] = [0, 0];
  for (let first: string | undefined = ''; first !== undefined;) {
    const census: Census = await Census.take(pass, first, limits.inodesAtOnce);
    await extents.check(census);
    await checkEntries(pass, census, first === '');
    await checkAttached(pass, census, first === '');
    await checkTree(pass, census);
    await checkInodes(pass, census);
    inodes += census.records;
    for (const { ino, isJudged, isMissing } of census.all())
      if (isJudged && !isMissing) highestIno = Math.max(highestIno, ino);
    first = census.next;
  }
  await extents.reportSharing();
  if (highestIno >= bounds.nextIno)
    report({
      rule: 'low-counter',
      key: INODE_COUNTER,
      detail: `it is ${bounds.nextIno}, and inode ${highestIno} exists`,
    });
  return { revision: pass.revision, inodes, keysRead: reader.keysRead, findings };
}
