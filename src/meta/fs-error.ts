export type Errno =
  | 'EPERM'
  | 'ENOENT'
  | 'EIO'
  | 'EACCES'
  | 'EEXIST'
  | 'EXDEV'
  | 'ENOTDIR'
  | 'EISDIR'
  | 'EINVAL'
  | 'EFBIG'
  | 'ENOSPC'
  | 'EROFS'
  | 'EMLINK'
  | 'ENAMETOOLONG'
  | 'ENOTEMPTY'
  | 'ESTALE'
  | 'E2BIG'
  | 'ENODATA'
  /** The file has changed since the caller saw it. */
  | 'ECHANGED';

/** An operation's answer, as opposed to a fault of the node. */
export class FsError extends Error {
  constructor(
    readonly errno: Errno,
    detail: string = errno,
  ) {
    super(detail);
  }
}

/** For a `catch`: turns an operation's refusal into no result, and lets any other failure through. */
export function noneIfRefused(error: unknown): undefined {
  if (error instanceof FsError) return undefined;
  throw error;
}

export function isErrno(error: unknown, errno: Errno): boolean {
  return error instanceof FsError && error.errno === errno;
}
