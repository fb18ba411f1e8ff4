import { InvalidArgumentError, type Command } from 'commander';
import type { NbdOptions } from '../daemon/nbd-service.js';
import { isDots, MAX_NAME_BYTES } from '../fs/paths.js';
import type { FileExport } from '../gateway/file-exports.js';
import type { Name } from '../meta/keys.js';
import { MOST_NAME_BYTES } from '../nbd/protocol.js';
import type { NbdServerOptions } from '../nbd/server.js';
import { parseNetwork, type Address, type Network } from '../runtime/network.js';
import { Refusal } from '../runtime/refusal.js';
import { readCertificates } from './certificates.js';
import { option } from './program.js';
import * as values from './values.js';

const LOOPBACK = '127.0.0.0/8,::1';

export interface NbdServerFlags {
  readonly nbdAllow?: Network[];
  readonly nbdCacert?: string;
  readonly nbdCert?: string;
  readonly nbdKey?: string;
}

export interface FileExportFlags extends NbdServerFlags {
  readonly nbdListen?: Address;
  readonly nbdExport?: string[];
  readonly nbdExportRo?: string[];
}

export function addNbdServerOptions(command: Command): void {
  command
    .addOption(option('--nbd-allow <networks>', `NBD clients to let in; repeatable (default: ${LOOPBACK})`, networks))
    .addOption(option('--nbd-cert <file>', 'the certificate of the NBD server, which then requires TLS'))
    .addOption(option('--nbd-key <file>', 'the key of that certificate'))
    .addOption(option('--nbd-cacert <file>', 'requires of NBD clients a certificate from this CA'));
}

export function nbdServerOptions(listen: Address, flags: NbdServerFlags): NbdServerOptions {
  const certificates = readCertificates('nbd', flags.nbdCacert, flags.nbdCert, flags.nbdKey);
  if (certificates && !certificates.cert) throw new Refusal('--nbd-cacert needs --nbd-cert and --nbd-key');
  return { listen, allowed: flags.nbdAllow ?? networks(LOOPBACK), certificates };
}

export function addFileExportOptions(command: Command): void {
  command
    .addOption(option('--nbd-listen <host:port>', 'where to serve files as disks', values.address))
    .addOption(option('--nbd-export <name=path>', 'a file to serve as a disk; repeatable', values.repeated))
    .addOption(option('--nbd-export-ro <name=path>', 'the same, read-only', values.repeated));
  addNbdServerOptions(command);
}

export function fileExportOptions(flags: FileExportFlags): NbdOptions | undefined {
  const { nbdListen, nbdExport = [], nbdExportRo = [] } = flags;
  const exports = [...nbdExport.map(fileExport(false)), ...nbdExportRo.map(fileExport(true))];
  if (!nbdListen !== (exports.length === 0)) throw new Refusal('--nbd-listen and --nbd-export go together');
  const twice = exports.find(({ name }, index) => exports.findIndex((other) => other.name === name) < index);
  if (twice) throw new Refusal(`two NBD exports are named "${twice.name}"`);
  return nbdListen && { ...nbdServerOptions(nbdListen, flags), exports };
}

const fileExport =
  (readOnly: boolean) =>
  (text: string): FileExport => {
    const [, name, pathText = ''] = /^([^=]*)=(\/.*[^/])$/s.exec(text) ?? [];
    const path = Buffer.from(pathText).toString('latin1').split('/').filter(Boolean) as Name[];
    const isPlain = path.every((part) => !isDots(part) && part.length <= MAX_NAME_BYTES);
    if (name === undefined || !isPlain || Buffer.byteLength(name) > MOST_NAME_BYTES)
      throw new Refusal(`an NBD export is NAME=/PATH/OF/FILE, with no . or .. in the path, and not "${text}"`);
    return { name, path, readOnly };
  };

function networks(text: string, earlier: Network[] = []): Network[] {
  const parsed = text.split(',').map((each) => parseNetwork(each.trim()));
  if (parsed.includes(undefined))
    throw new InvalidArgumentError('Expected addresses or networks with commas between, such as 10.0.0.0/24.');
  return [...earlier, ...(parsed as Network[])];
}
