import assert from 'node:assert/strict';
import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { repository, scratch } from './system.js';

/** Gives the root of a copy in which the one `text` of a built file is replaced. */
export function mutant(t, file, text, replacement) {
  const copy = scratch(t);
  for (const path of ['bin', 'dist', 'test', 'package.json'])
    cpSync(repository(path), join(copy, path), { recursive: true });
  symlinkSync(repository('node_modules'), join(copy, 'node_modules'));
  const code = readFileSync(join(copy, 'dist', file), 'utf8');
  assert.equal(code.split(text).length, 2, `${file} does not have this exactly once: ${text}`);
  writeFileSync(join(copy, 'dist', file), code.replace(text, replacement));
  return copy;
}
