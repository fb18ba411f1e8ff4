/** A limit on what is under way, within a wider one. The last to be let in may go past it. */
export class Budget {
  private used = 0;
  /** Those who found no room, here or in a narrower budget, longest waiting first. */
  private readonly waiting = new Set<() => void>();

  constructor(
    private readonly limit: number,
    private readonly wider?: Budget,
    /** Whether, while it has nothing, it is let in however much others have. */
    private readonly isAssured = false,
  ) {}

  /** If there is no room, `wake` is called once when there may be. */
  hasRoom(wake: () => void): boolean {
    if (this.used === 0 && this.isAssured) return true;
    if (this.used < this.limit && (this.wider?.hasRoom(wake) ?? true)) return true;
    this.waiting.add(wake);
    return false;
  }

  take(amount: number): void {
    this.used += amount;
    this.wider?.take(amount);
  }

  giveBack(amount: number): void {
    this.used -= amount;
    this.wider?.giveBack(amount);
    if (this.waiting.size === 0) return;
    for (const wake of [...this.waiting]) {
      if (this.used >= this.limit) break;
      if (this.waiting.delete(wake)) wake();
    }
  }

  forget(wake: () => void): void {
    this.waiting.delete(wake);
    this.wider?.forget(wake);
  }
}

/** Past any of these, calls wait in their sockets. Bytes count only for large records. */
export interface Budgets {
  readonly calls: Budget;
  readonly callBytes: Budget;
  readonly replyBytes: Budget;
}

const MIB = 1 << 20;

export const nodeBudgets = (): Budgets => ({
  calls: new Budget(2048),
  callBytes: new Budget(128 * MIB),
  replyBytes: new Budget(128 * MIB),
});

/** For all the connections of one client. Whatever other clients hold, it can have one large transfer each way. */
export const clientBudgets = (node: Budgets): Budgets => ({
  calls: new Budget(512, node.calls, true),
  callBytes: new Budget(64 * MIB, node.callBytes, true),
  replyBytes: new Budget(48 * MIB, node.replyBytes, true),
});

/** Less than its client has, which may have left a dead connection behind. It can always have one call. */
export const connectionBudgets = (client: Budgets): Budgets => ({
  calls: new Budget(128, client.calls, true),
  callBytes: new Budget(32 * MIB, client.callBytes),
  replyBytes: new Budget(16 * MIB, client.replyBytes),
});
