import { Socket, type SocketConstructorOpts } from 'node:net';

/** Shared by all sockets, since what is read into it is copied out at once. */
const SCRATCH = Buffer.allocUnsafeSlow(64 << 10);
/** Enough for the headers of the next large record, which then has a place of its own. */
const SHORT_SCRATCH = SCRATCH.subarray(0, 512);

/** A socket whose reader may say where the next bytes belong. A chunk that was read there is a view of that place. */
export type Intake = Socket & { placeForMore?: () => Buffer | undefined };

/**
 * Node gives every read of 64 KiB a new buffer. A stream of writes then costs a copy, fresh pages and, every 64 MiB, a
 * full garbage collection. `onread` avoids that, but is an option only of a new socket, so one takes over the handle.
 */
export function takeOver(accepted: Socket): Intake {
  const holder = accepted as unknown as { _handle: unknown };
  let socket: Intake | undefined = undefined;
  let [target, wasPlaced] = [SCRATCH as Buffer, false];
  const onread = {
    buffer: (): Buffer => (target = socket?.placeForMore?.() ?? (wasPlaced ? SHORT_SCRATCH : SCRATCH)),
    callback(length: number): void {
      wasPlaced = target !== SCRATCH && target !== SHORT_SCRATCH;
      const chunk = target.subarray(0, length);
      socket!.emit('data', wasPlaced ? chunk : Buffer.from(chunk));
    },
  };
  socket = new Socket({ handle: holder._handle, allowHalfOpen: true, onread } as SocketConstructorOpts);
  holder._handle = null;
  accepted.destroy();
  return socket;
}
