/*
 * Promise 2 for file data, with inode locks that may be broken at any time (file-writer.ts, locked-file.ts,
 * inode-locks.ts). Each node writes its own byte of the same block, so it must copy the other's, and both nodes read.
 *
 * A block's contents are a bit for each byte that is written. reuse.pml shows that a read returns the contents that
 * its extent was published with, so here they stand in the extent's place.
 */

#define REVISIONS 6
#define READER_CHANGES 0

#define NOBODY 0
#define own(n) (1 << (n)) /* Node n's byte, and also its lock's key. */

byte lock[REVISIONS + 1];
byte published[REVISIONS + 1];
#define carry_over() lock[head] = lock[head - 1]; published[head] = published[head - 1]

#include "cluster.pml"

byte pending[NODES]; /* A new block that only its writer knows of, or 0. */
byte shown;          /* The bytes that clients have been told of. */
byte lost;           /* Those whose lock was broken before they were published, which promise 3 allows. */

/* A node learns of a broken lock only from its cache, and then drops what is pending. */
#define holds(n) (lock[cache[n]] == own(n))
#define contents(n) (holds(n) && pending[n] -> pending[n] : published[cache[n]])

#ifdef NO_LOCK_COMPARISON
#define lock_stands(n) true
#else
#define lock_stands(n) (lock[head] == own(n))
#endif

#ifdef NO_RECALL
#define must_recall(n) false
#else
#define must_recall(n) (lock[cache[n]] == own(1 - (n)))
#endif

proctype writer(byte me) {
  byte revision, block, base;

  /* Take the lock, copy the rest of the block, write the new one, and record it. */
  d_step { lock[head] == NOBODY -> commit(); lock[head] = own(me); revision = head };
  d_step { cache[me] >= revision -> revision = 0; block = published[cache[me]] | own(me) };
  d_step { pending[me] = block; block = 0; revision = cache[me] };

  /* The reply to the UNSTABLE write. */
  d_step { may_reply(me, revision) -> shown = shown | own(me); revision = 0 };

  /* The plan starts from the record as the cache shows it, and is made again until etcd accepts it. */
  do
  :: !holds(me) -> pending[me] = 0; break
  :: d_step { holds(me) -> base = published[cache[me]] };
     if
     :: d_step {
          lock_stands(me) && published[head] == base ->
          commit(); published[head] = pending[me]; base = 0; revision = head
        };
        d_step { cache[me] >= revision -> pending[me] = 0; revision = cache[me] };
        /* The reply to the COMMIT. From now on nothing excuses the byte's loss. */
        atomic { may_reply(me, revision) -> lost = lost & ~own(me); revision = 0 };
        break
     :: d_step { !(lock_stands(me) && published[head] == base) -> base = 0 }
     fi
  od
}

/* A peer that breaks the lock, a lease that expires, or the holder that gives it back once it has published. */
proctype unlocker() {
  do
  :: d_step {
       lock[head] != NOBODY ->
       lost = lost | (lock[head] & ~published[head]);
       commit(); lock[head] = NOBODY
     }
  od
}

/* One client, which sends each read to either node. */
proctype reader() {
  byte me, owed, revision, answer;

  do
  :: atomic { select(me : 0 .. 1); owed = shown & ~lost; revision = head };
     d_step { is_fresh(me, revision) && !must_recall(me) -> revision = 0 };
     d_step {
       answer = contents(me);
       assert((owed & ~lost & ~answer) == 0);
       owed = 0; revision = cache[me]
     };
     d_step { may_reply(me, revision) -> shown = shown | answer; answer = 0; revision = 0; me = 0 }
  od
}

init {
  atomic { run writer(PEER); run writer(LESSEE); run unlocker(); run reader() }
}
