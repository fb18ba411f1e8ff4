import { NBD_PARSERS } from './nbd-parsers.js';
import { RPC_PARSERS } from './rpc-parsers.js';
import { STORED_PARSERS } from './stored-parsers.js';

/**
 * A parser has a `name`, the `errors` that it may throw, and `cases`: pairs of a valid sample and a function that feeds
 * it bytes. That function refuses them by throwing one of those errors, or by returning false. It may
 * state the `bufferBytes` that one input can make it ask for. With `isAlwaysRefused`, only the samples may pass.
 */
export const PARSERS = [...RPC_PARSERS, ...NBD_PARSERS, ...STORED_PARSERS];
