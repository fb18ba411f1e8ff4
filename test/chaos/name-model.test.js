import assert from 'node:assert/strict';
import { test } from 'node:test';
import { findUnexplainedName } from './name-model.js';

/** Each line is `START END PROCEDURE ARGUMENTS... STATUS [RESULT]`. Gives the start of the call that is at fault. */
function judge(...lines) {
  const calls = lines.map((line) => {
    const [, start, end, procedure, args, status, result] = /^(\d+) (\d+) (\w+) (.*) ([A-Z]+) ?(.*)$/.exec(line);
    const reply = { status, handle: result, nlink: Number(result), names: `. .. ${result}`.trim().split(' ') };
    return { startMs: Number(start), endMs: Number(end), procedure, args: args.split(' '), ...reply };
  });
  return findUnexplainedName('root', calls)?.startMs;
}

test('calls that overlap may take effect in either order, and calls that do not may not', () => {
  assert.equal(judge('1 4 create root a OK f', '2 3 lookup root a NOENT', '2 3 lookup root a OK f'), undefined);
  assert.equal(judge('1 2 create root a OK f', '3 4 lookup root a NOENT'), 3);
  assert.equal(judge('1 9 create root a OK f', '2 3 lookup root a OK f', '4 5 lookup root a NOENT'), 4);
});

test('a name is made once, and a retransmission that is carried out again shows', () => {
  assert.equal(judge('1 3 create root a OK f', '2 4 create root a OK g'), 2);
  assert.equal(judge('1 2 create root a OK f', '3 4 remove root a NOENT'), 3);
});

test('a call that was refused must not take effect later', () => {
  const story = ['1 2 create root a OK f', '3 4 create root a EXIST', '5 6 remove root a OK'];
  assert.equal(judge(...story, '7 8 readdir root OK'), undefined);
  assert.equal(judge(...story, '7 8 readdir root OK a'), 7);
});

test('two directories cannot move into each other, and one with entries cannot go', () => {
  const two = ['1 2 mkdir root a OK p', '3 4 mkdir root b OK q'];
  assert.equal(judge(...two, '5 7 rename root a q a OK', '6 8 rename root b p b INVAL'), undefined);
  assert.equal(judge(...two, '5 7 rename root a q a OK', '6 8 rename root b p b OK'), 6);
  assert.equal(judge(...two, '5 7 create p a OK f', '6 8 rmdir root a OK'), 6);
});

test('link counts follow the names', () => {
  const linked = ['1 2 create root a OK f', '3 4 link f root b OK', '5 6 rename root a root b OK'];
  assert.equal(judge(...linked, '7 8 getattr f OK 2', '7 8 getattr root OK 2'), undefined);
  assert.equal(judge(...linked, '7 8 getattr f OK 1'), 7);
});
