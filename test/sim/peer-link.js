/** The `Dial` of one process. A question reaches whichever process the other machine has by then, if any. */
export function dialFrom(machine, actor) {
  const { sim } = machine;
  const { scheduler, random } = sim;
  const delayMs = () => random.between(0.05, sim.fault('slow messages', 0.01) ? 100 : 0.5);
  return (_, { token, addresses }) => {
    const other = sim.machines.find(({ name }) => name === addresses[0].host);
    const isCut = () => machine.isCutFromPeers || other.isCutFromPeers;

    function confirm(revision, resolve) {
      const { process } = other;
      const answer = (confirmed) => isCut() || scheduler.after(delayMs(), () => resolve(confirmed), actor);
      const arrive = async () => {
        const { lease } = process;
        const confirmed =
          lease?.token.toString('hex') === token &&
          (await lease.confirm(revision).then(
            () => true,
            () => false,
          ));
        if (confirmed) sim.count('confirmations');
        answer(confirmed);
      };
      if (!process) return random.chance(0.5) && answer(false);
      if (!isCut()) scheduler.after(delayMs(), arrive, process.actor);
    }
    return { confirm: (revision) => new Promise((resolve) => confirm(revision, resolve)), close() {} };
  };
}
