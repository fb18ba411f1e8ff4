import { AUTH_NULL, AUTH_SHORT, AUTH_UNIX, AuthFault, MOST_AUTH_BYTES } from './message.js';
import type { UnixCredential } from './program.js';
import { XdrError, type XdrReader } from './xdr.js';

const MOST_MACHINE_NAME_BYTES = 255;
const MOST_GROUPS = 16;

/** Reads a call's credential and verifier. Undefined stands for AUTH_NULL. */
export function readCredential(call: XdrReader): UnixCredential | undefined | AuthFault {
  let fault: AuthFault = AuthFault.badCredential;
  try {
    const flavor = call.uint32();
    const body = call.nested(MOST_AUTH_BYTES);
    // Another server at this address may have issued one. This answer has the client send its full credential.
    if (flavor === AUTH_SHORT) return AuthFault.unknownShorthand;
    if (flavor !== AUTH_UNIX && flavor !== AUTH_NULL) return AuthFault.badCredential;
    const credential = flavor === AUTH_UNIX ? readUnix(body) : undefined;
    fault = AuthFault.badVerifier;
    // Neither flavor has anything in its verifier.
    call.uint32();
    call.skipOpaque(MOST_AUTH_BYTES);
    return credential;
  } catch (error) {
    if (error instanceof XdrError) return fault;
    throw error;
  }
}

function readUnix(body: XdrReader): UnixCredential {
  // A stamp and a machine name, which prove nothing.
  body.uint32();
  body.skipOpaque(MOST_MACHINE_NAME_BYTES);
  const credential = { uid: body.uint32(), gid: body.uint32(), groups: [] as number[] };
  for (let left = body.choice(MOST_GROUPS + 1); left > 0; left--) credential.groups.push(body.uint32());
  return credential;
}
