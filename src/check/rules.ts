/** What fsck and the scrubber look for. These names are in JSON output and label metrics, so none may change. */
export const RULES = [
  'damaged-record',
  'dangling-entry',
  'orphan-entry',
  'unreachable-inode',
  'link-count',
  'wrong-parent',
  'cycle',
  'stray-key',
  'orphan-extent',
  'shared-blocks',
  'outside-arena',
  'outside-file',
  'block-count',
  'future-generation',
  'arena-owner',
  'low-counter',
] as const;

export type Rule = (typeof RULES)[number];
