// Runs the entry point of etcfsctl once for each message, in a thread. Loading its modules is most of a short command.
import { parentPort } from 'node:worker_threads';

class Exit {}

let [runs, result] = [0];
for (const stream of ['stdout', 'stderr']) {
  process[stream].write = (text, done) => {
    result[stream] += text;
    done?.();
    return true;
  };
}
process.exit = (status = process.exitCode ?? 0) => {
  result.status = status;
  throw new Exit();
};
process.setMaxListeners(0);
process.stdout.setMaxListeners(0);

parentPort.on('message', async (args) => {
  result = { stdout: '', stderr: '' };
  process.argv = [process.execPath, 'etcfsctl', ...args];
  process.exitCode = undefined;
  await import(`${import.meta.resolve('#etcfs/cli/etcfsctl.js')}?${++runs}`).catch((error) => {
    if (!(error instanceof Exit)) throw error;
  });
  parentPort.postMessage(result);
});
