import { randomInt } from 'node:crypto';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { cleanup } from './system.js';

const RESEND_MS = 1000;

export async function boundSocket(t, address, port = 0) {
  const socket = createSocket(address.includes(':') ? 'udp6' : 'udp4');
  await once(socket.bind(port, address), 'listening');
  cleanup(t, () => socket.close());
  return socket;
}

/** RPC over UDP. Like a connected socket, it takes replies only from where it sent its calls. */
export class Udp {
  #waiting = new Map();
  #xid = randomInt(2 ** 31);

  constructor(socket, host, port) {
    Object.assign(this, { socket, host, port });
    socket.on('message', (reply, from) => {
      if (from.address === host && from.port === port && reply.readUInt32BE(4) === 1)
        this.#waiting.get(reply.readUInt32BE())?.(reply);
    });
  }

  nextXid() {
    return ++this.#xid;
  }

  async call(message) {
    const send = () => this.socket.send(message, this.port, this.host);
    const resending = setInterval(send, RESEND_MS);
    send();
    const reply = await new Promise((resolve) => this.#waiting.set(message.readUInt32BE(), resolve));
    clearInterval(resending);
    return reply;
  }
}
