import { isIP, type Socket } from 'node:net';
import { connect, createServer } from 'node:tls';
import type { Certificates } from '../runtime/network.js';
import { Disconnected } from './protocol.js';

/** With a CA, the client must show a certificate that it signed. Only a `tls.Server` checks that. */
export function secureAsServer(plain: Socket, certificates: Certificates): Promise<Socket> {
  return new Promise((resolve, reject) => {
    plain.on('close', () => reject(new Disconnected('the connection was closed while TLS started')));
    createServer({ ...certificates, requestCert: certificates.ca !== undefined })
      .on('secureConnection', resolve)
      .on('tlsClientError', (error) => reject(new Disconnected(`TLS failed: ${error.message}`)))
      .emit('connection', plain);
  });
}

export function secureAsClient(plain: Socket, host: string, certificates: Certificates): Promise<Socket> {
  return new Promise((resolve, reject) => {
    const secure = connect({ ...certificates, socket: plain, host, servername: isIP(host) ? undefined : host })
      .on('secureConnect', () => resolve(secure))
      .on('error', (error: Error) => reject(new Disconnected(`TLS failed: ${error.message}`)))
      .on('close', () => reject(new Disconnected('the connection was closed while TLS started')));
  });
}
