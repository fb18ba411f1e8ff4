import type { Credentials } from '../fs/caller.js';
import { DOT, DOT_DOT } from '../fs/paths.js';
import type { Name } from '../meta/keys.js';
import { parseNetwork } from '../runtime/network.js';
import { Refusal } from '../runtime/refusal.js';

const NOBODY = 65_534;
const FIRST_UNPRIVILEGED_PORT = 1024;

/** What an export allows one set of clients. */
export interface Rule {
  /** As written: `*`, an address, or a network. */
  readonly clients: string;
  readonly matches: (address: string) => boolean;
  /** The narrowest rule that matches decides. */
  readonly prefixBits: number;
  readonly readOnly: boolean;
  readonly squashRoot: boolean;
  /** Calls must come from a port that only root can bind. */
  readonly secure: boolean;
}

export interface Export {
  readonly path: readonly Name[];
  readonly rules: readonly Rule[];
}

type Options = Pick<Rule, 'readOnly' | 'squashRoot' | 'secure'>;

/** Those of exports(5). */
const DEFAULTS: Options = { readOnly: true, squashRoot: true, secure: true };
const OPTIONS = new Map<string, Partial<Options>>([
  ['ro', { readOnly: true }],
  ['rw', { readOnly: false }],
  ['root_squash', { squashRoot: true }],
  ['no_root_squash', { squashRoot: false }],
  ['secure', { secure: true }],
  ['insecure', { secure: false }],
]);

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

/** Reads lines like `/data 10.0.0.0/8(rw) *(ro)`. Lines for one path add up. */
export function parseExports(lines: readonly string[]): Export[] {
  const exports = new Map<string, Export>();
  for (const line of lines) {
    const refuse = (why: string): never => {
      throw new Refusal(`export ${JSON.stringify(line)}: ${why}`);
    };
    const [text = '', ...clients] = line.trim().split(/\s+/);
    if (!text.startsWith('/')) refuse('it must start with an absolute path');
    if (clients.length === 0) refuse('it names no clients; try "/ *(rw)"');
    const path = splitPath(Buffer.from(text).toString('latin1'));
    const rules = [
      ...(exports.get(pathText(path))?.rules ?? []),
      ...clients.map((client) => parseRule(client, refuse)),
    ];
    exports.set(pathText(path), { path, rules: rules.sort((a, b) => b.prefixBits - a.prefixBits) });
  }
  return [...exports.values()];
}

function parseRule(text: string, refuse: (why: string) => never): Rule {
  if (text.startsWith('(')) refuse(`options ${JSON.stringify(text)} must follow their client with no space between`);
  const [, clients, list = ''] =
    /^([^()]+)(?:\(([^()]*)\))?$/.exec(text) ??
    refuse(`${JSON.stringify(text)} is not CLIENT(OPTION,...), with no spaces`);
  const options = { ...DEFAULTS };
  for (const name of list.split(',').filter(Boolean)) {
    const known = [...OPTIONS.keys()].join(', ');
    Object.assign(
      options,
      OPTIONS.get(name.toLowerCase()) ?? refuse(`unknown option ${JSON.stringify(name)}; known are ${known}`),
    );
  }
  return { clients: clients!, ...parseClients(clients!, refuse), ...options };
}

function parseClients(text: string, refuse: (why: string) => never): Pick<Rule, 'matches' | 'prefixBits'> {
  if (text === '*') return { matches: () => true, prefixBits: -1 };
  return parseNetwork(text) ?? refuse(`${JSON.stringify(text)} is not *, an IP address, or a network like 10.0.0.0/8`);
}

/** The rule that lets a client use an export, if any does. */
export function ruleFor({ rules }: Export, { address, port }: { address: string; port: number }): Rule | undefined {
  const rule = rules.find(({ matches }) => matches(address));
  return rule?.secure && port >= FIRST_UNPRIVILEGED_PORT ? undefined : rule;
}

/** Whom a call counts as. One with no credential is nobody. */
export function credentialsUnder(rule: Rule, sent: Credentials | undefined): Credentials {
  if (!sent) return { uid: NOBODY, gid: NOBODY, groups: [] };
  if (!rule.squashRoot) return sent;
  const squash = (id: number): number => id || NOBODY;
  return { uid: squash(sent.uid), gid: squash(sent.gid), groups: sent.groups.map(squash) };
}
