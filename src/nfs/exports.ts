import type { Credentials } from '../fs/caller.js';
import type { Name } from '../meta/keys.js';
import { DOT, DOT_DOT } from '../meta/names.js';
import type { Clients } from './export-clients.js';
import type { ExportOptions } from './export-options.js';

/** What MOUNT can carry. */
export const MOST_PATH_BYTES = 1024;

export interface Rule extends ExportOptions {
  readonly clients: Clients;
}

export interface Export {
  readonly path: readonly Name[];
  /** The first that matches decides. */
  readonly rules: readonly Rule[];
}

export const pathText = (path: readonly Name[]): string => `/${path.join('/')}`;

/** The names in a path whose bytes are one to a character. `..` is taken by the letter. */
export function splitPath(path: string): Name[] {
  const names: Name[] = [];
  for (const name of path.split('/') as Name[]) {
    if (name === DOT_DOT) names.pop();
    else if (name !== '' && name !== DOT) names.push(name);
  }
  return names;
}

/** Whom a call counts as. One with no credential is anonymous. */
export function credentialsUnder(rule: Rule, sent: Credentials | undefined): Credentials {
  const { anonymousUid: uid, anonymousGid: gid } = rule;
  if (!sent || rule.squashAll) return { uid, gid, groups: [] };
  if (!rule.squashRoot) return sent;
  return { uid: sent.uid || uid, gid: sent.gid || gid, groups: sent.groups.map((group) => group || gid) };
}
