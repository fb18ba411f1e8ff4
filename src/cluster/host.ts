import { readdir, readFile, readlink } from 'node:fs/promises';
import { hostname } from 'node:os';

/** Names one process, among all machines and across reboots. */
export interface ProcessIdentity {
  /** Empty if the machine has no ID, and so cannot be recognised after a reboot. */
  readonly machine: string;
  readonly boot: string;
  readonly pidNamespace: string;
  readonly pid: number;
  readonly startTicks: string;
}

/** `ended` is a proof that none of its writes can still reach the device. */
export type Fate = 'ended' | 'running' | 'unknown';

/** The machine that a node runs on. */
export interface Host {
  readonly process: ProcessIdentity;
  /** Of an earlier run's process. If that is this one, the run has ended: a node drains one run before the next. */
  fateOf(other: ProcessIdentity): Promise<Fate>;
}

/** Fields of /proc/PID/stat, counted from the one after the command's name. */
const STATE_FIELD = 0;
const START_FIELD = 19;

async function statFields(pid: number): Promise<string[]> {
  const stat = await readFile(`/proc/${pid}/stat`, 'latin1');
  return stat.slice(stat.lastIndexOf(')') + 2).split(' ');
}

async function fateInThisNamespace({ pid, startTicks }: ProcessIdentity): Promise<Fate> {
  try {
    // Not /proc alone, which may hide another user's processes.
    process.kill(pid, 0);
    const fields = await statFields(pid);
    if (fields[START_FIELD] !== startTicks) return 'ended';
    // A killed process shows as a zombie while its other threads are still finishing their writes.
    return fields[STATE_FIELD] === 'Z' && (await readdir(`/proc/${pid}/task`)).length === 1 ? 'ended' : 'running';
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === 'ESRCH' ? 'ended' : 'unknown';
  }
}

export async function linuxHost(): Promise<Host> {
  const machineId = (await readFile('/etc/machine-id', 'latin1').catch(() => '')).trim();
  const self: ProcessIdentity = {
    // Cloned machines often share an ID, and seldom a name too.
    machine: machineId && `${hostname()}/${machineId}`,
    boot: (await readFile('/proc/sys/kernel/random/boot_id', 'latin1')).trim(),
    pidNamespace: await readlink('/proc/self/ns/pid'),
    pid: process.pid,
    startTicks: (await statFields(process.pid))[START_FIELD]!,
  };
  return {
    process: self,
    async fateOf(other) {
      if (other.boot !== self.boot) return self.machine !== '' && other.machine === self.machine ? 'ended' : 'unknown';
      if (other.pidNamespace !== self.pidNamespace) return 'unknown';
      return other.pid === self.pid ? 'ended' : fateInThisNamespace(other);
    },
  };
}
