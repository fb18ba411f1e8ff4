/** Bytes, one to a character, as text that is safe in a log or a terminal. */
export function printable(bytes: string): string {
  return bytes.replace(/[^ -[\]-~]/g, (byte) => `\\x${byte.charCodeAt(0).toString(16).padStart(2, '0')}`);
}
