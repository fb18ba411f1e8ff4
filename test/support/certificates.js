import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { requireTool, scratch } from './system.js';

/** Makes `ca`, `server` and `client`, each a `.crt` and a `.key`. Returns what gives the path of one. */
export function makeCertificates(t) {
  requireTool('openssl', "Debian's openssl");
  const directory = scratch(t);
  const path = (name) => join(directory, name);
  const make = (name, ...args) => {
    const fresh = [
      '-newkey',
      'ec',
      '-pkeyopt',
      'ec_paramgen_curve:P-256',
      '-nodes',
      '-keyout',
      path(`${name}.key`),
      '-out',
      path(`${name}.crt`),
    ];
    execFileSync('openssl', ['req', '-x509', ...fresh, '-subj', `/CN=${name}`, ...args], { stdio: 'ignore' });
  };
  make('ca');
  const leaf = ['-addext', 'basicConstraints=CA:FALSE', '-addext', 'subjectAltName=IP:127.0.0.1,DNS:localhost'];
  for (const name of ['server', 'client']) make(name, '-CA', path('ca.crt'), '-CAkey', path('ca.key'), ...leaf);
  return path;
}
