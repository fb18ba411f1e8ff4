// Parsers with one fault each, for the test that `feed.js` finds it. All take their sample.
const SAMPLE = Buffer.from('a valid message');
const hoard = [];

const FAULTS = {
  'wrong error': (bytes) => void bytes.readUInt32BE(bytes.length),
  'lost rejection': () => void Promise.reject(new Error('nobody handles this')),
  'endless loop'() {
    for (;;);
  },
  'endless wait': () => new Promise(() => {}),
  'large buffer': () => void Buffer.allocUnsafe(2 ** 30),
  'buffer leak': () => void hoard.push(Buffer.alloc(1 << 20, 1)),
  'heap leak': () => void hoard.push(Array(10_000).fill(0.5)),
};

const name = new URL(import.meta.url).searchParams.get('fault');
export const PARSERS = [
  { name, errors: [], cases: [[SAMPLE, (bytes) => bytes.equals(SAMPLE) || FAULTS[name](bytes)]] },
];
