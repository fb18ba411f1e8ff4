/** Something that the operator must put right. Its message is the one line that they see. */
export class Refusal extends Error {}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Bytes, one to a character, as text that is safe in a log or a terminal. */
export function printable(bytes: string): string {
  return bytes.replace(/[^ -[\]-~]/g, (byte) => `\\x${byte.charCodeAt(0).toString(16).padStart(2, '0')}`);
}
