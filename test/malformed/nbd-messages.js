// What a valid NBD client sends to an export named `disk`.
import * as nbd from '../support/nbd.js';
import { be, requestBytes, string } from '../support/nbd.js';

const join = (...parts) => Buffer.concat(parts);
const option = (number, ...data) => join(Buffer.from('IHAVEOPT'), be(4, number), string(join(...data)));
const NAME = string('disk');
const CONTEXTS = [NAME, be(4, 1), string('base:allocation')];
const GO = option(nbd.GO, NAME, be(2, 1), be(2, 2));

/** Each ends inside the export. After the first, all requests are allowed. */
export const NBD_HANDSHAKES = [
  join(be(4, 3), option(nbd.STRUCTURED), option(nbd.SET_META, ...CONTEXTS), GO),
  join(be(4, 3), option(nbd.LIST), option(nbd.LIST_META, ...CONTEXTS), option(nbd.INFO, NAME, be(2, 0)), GO),
  join(be(4, 1), option(nbd.STARTTLS), option(nbd.EXPORT_NAME, Buffer.from('disk'))),
];

export const NBD_REQUESTS = [
  requestBytes(nbd.READ, 4096, 512, nbd.DF),
  join(requestBytes(nbd.WRITE, 4090, 12, nbd.FUA), Buffer.alloc(12, 1)),
  join(requestBytes(nbd.FLUSH, 0, 0), requestBytes(nbd.DISC, 0, 0)),
  requestBytes(nbd.TRIM, 0, 8192),
  requestBytes(nbd.ZERO, 100, 8192, nbd.NO_HOLE),
  requestBytes(nbd.STATUS, 0, 8192, nbd.REQ_ONE),
];
