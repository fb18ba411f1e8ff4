/*
 * Promise 4 when an arena changes hands (arenas.ts, fencing.ts, lane.ts). Three runs want one arena: two lives of node
 * a, and one of node b. Each has a file of one block. A run may lose its lease at any time and never notice, and its
 * write may reach the device at any later time until it is cut off.
 *
 * The assertion is that a published block holds its own file's bytes. reuse.pml goes on from there to what reads see.
 */

#define RUNS 3
#define A1 0
#define A2 1
#define B 2
#define BLOCKS 2
#define NONE 9

/* ---- etcd ---- */

bool member[RUNS];    /* Its lease stands, and with it the key of its file's lock. */
bool current[RUNS];   /* gen:<node> is this run's generation. */
bool confirmed[RUNS]; /* Its run: record says cutOff. */
bool rejoined;        /* A2 has a run: record. */
byte extent[RUNS] = NONE;
byte arena = NONE;    /* The run that the arena's key is taken to belong to. */

/* The key names only a node. It belongs to the last run of that node which had joined when it was written. */
#define credited(r) ((r) == A1 && rejoined -> A2 : (r))

/* A plan is made from a cache that may be old, and compares the arena key's revision. Any write of the key voids it. */
bool may_free, may_take_back;

inline write_arena_key(owner) {
  arena = owner;
  may_free = false;
  may_take_back = false
}

/* Without it, A1 could claim the arena in A2's name, or give it up while A2 writes there. */
#ifdef NO_GENERATION_GUARD
#define may_commit(r) true
#else
#define may_commit(r) current[r]
#endif

/* ---- The device ---- */

byte disk[BLOCKS] = NONE;
byte in_flight[RUNS] = NONE; /* The block of a write that has left the run. */
bool cut_off[RUNS];

#define is_intact(r) (extent[r] == NONE || disk[extent[r]] == (r))
#define is_unused(block) (extent[A1] != (block) && extent[A2] != (block) && extent[B] != (block))

#ifdef NO_DRAIN_BEFORE_GIVING_UP
#define is_drained(r) true
#else
#define is_drained(r) (in_flight[r] == NONE)
#endif

#ifdef NO_CUT_OFF
#define may_be_freed(r) (!current[r])
#else
#define may_be_freed(r) (!current[r] && confirmed[r])
#endif

#ifdef NO_PROOF_BEFORE_TAKING_BACK
#define is_proved_gone(r) true
#else
#define is_proved_gone(r) cut_off[r]
#endif

#define is_written (block != NONE && in_flight[me] == NONE)

proctype life(byte me) {
  byte block = NONE;

  /* Joining raises the node's generation, and the earlier run's lease has ended before this one takes an arena. */
  if
  :: atomic { me == A2 && !member[A1] -> current[A1] = false; current[A2] = true; member[A2] = true; rejoined = true }
  :: me != A2
  fi;

without_arena:
  do
  :: d_step { may_commit(me) && arena == NONE -> write_arena_key(credited(me)) }; break
  :: d_step { me == A2 && arena == A1 && is_proved_gone(A1) -> may_take_back = true }
  :: d_step { me == A2 && may_commit(me) && may_take_back -> write_arena_key(me) }; break
  od;

  /* From here on the run believes that the arena is its own, whatever etcd says. */
  do
  :: d_step { block == NONE && is_unused(0) -> block = 0; in_flight[me] = 0 }
  :: d_step { block == NONE && is_unused(1) -> block = 1; in_flight[me] = 1 }
  /* Publication compares the lock's key too. */
  :: d_step { is_written && may_commit(me) && member[me] -> extent[me] = block; block = NONE }
  :: d_step { is_written -> block = NONE }
  :: d_step { may_commit(me) && is_drained(me) && arena == credited(me) -> write_arena_key(NONE); block = NONE };
     goto without_arena
  od
}

/* What befalls a run: from time, from the device, and from whichever survivors fence it. */
proctype fate(byte r) {
  do
  :: d_step { in_flight[r] != NONE && !cut_off[r] -> disk[in_flight[r]] = r; in_flight[r] = NONE }
  :: d_step { extent[r] != NONE -> extent[r] = NONE } /* Its file is removed. */
  :: d_step { member[r] -> member[r] = false }
  :: d_step { current[r] && !member[r] -> cut_off[r] = true }
  /* With --fence none, nothing was cut off before the generation is raised. */
  :: d_step { current[r] && !member[r] -> current[r] = false; confirmed[r] = cut_off[r] }
  /* Its process ends later, and the operator confirms that. */
  :: d_step { !current[r] && arena == r -> cut_off[r] = true; confirmed[r] = true }
  :: d_step { arena == r && may_be_freed(r) -> may_free = true }
  :: d_step { may_free -> write_arena_key(NONE) }
  od
}

proctype reader() {
  assert(is_intact(A1) && is_intact(A2) && is_intact(B))
}

init {
  atomic {
    member[A1] = true; current[A1] = true;
    member[B] = true; current[B] = true;
    run life(A1); run life(A2); run life(B);
    run fate(A1); run fate(A2); run fate(B);
    run reader()
  }
}
