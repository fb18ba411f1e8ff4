/*
 * What coherence.pml, locks.pml and reuse.pml share: etcd's revisions, two nodes whose caches lag, and a read lease.
 *
 * A stale answer is given by one node under one lease, and further leases only make others wait longer. So one node,
 * the lessee, takes leases here. Its peer goes by barriers, and waits for it.
 *
 * Any process may pause for any time between two steps, so a crash is a pause that never ends. Each NO_... switch
 * takes out one guard, and models.slow.js expects a violation without it.
 *
 * A model defines REVISIONS, READER_CHANGES and carry_over(), which copies its own keys into the new revision.
 */

#define NODES 2
#define PEER 0
#define LESSEE 1

/* ---- etcd. A key is an array of its values, by revision. ---- */

byte head;
#define has_room (head < REVISIONS)

bool reader_key[REVISIONS + 1] = true; /* Whether the lessee's reader:<node> exists. */

inline commit() {
  head++;
  reader_key[head] = reader_key[head - 1];
  carry_over()
}

byte cache[NODES]; /* The revision that each node's cache shows. */

/* ---- The read lease ---- */

/*
 * There is no clock. A lease and a wait both last L, so all that time guarantees is this: a wait ends only after every
 * lease whose barrier was sent before the wait began. Otherwise either may end at any moment. Every wait begins when
 * the peer sees some revision, so the lease records how far the peer's cache had come when its barrier was sent.
 *
 * A barrier reaches etcd at once here. One that was sent earlier would only give a lease that ends sooner.
 */
typedef Lease {
  bool running;
  byte behind;        /* How many revisions the lessee's cache lacks of the head that its barrier read. */
  byte peer_cache;
  bool saw_deletion   /* The peer has seen the key go since the barrier was sent, and so less than L ago. */
}
Lease lease;

inline set_lease(is_running, revisions_behind, peer_revision) {
  lease.running = is_running;
  lease.behind = revisions_behind;
  lease.peer_cache = peer_revision;
  lease.saw_deletion = false
}

#ifdef NO_CATCHING_UP_BEFORE_LEASE
#define is_leased(n) ((n) == LESSEE && lease.running)
#else
#define is_leased(n) ((n) == LESSEE && lease.running && lease.behind == 0)
#endif

/* Node n may go by its cache, for something that began when etcd was at `since`: by its lease, or after a barrier. */
#define is_fresh(n, since) (is_leased(n) || cache[n] >= (since))

/* L may have passed since the peer saw the revision. */
#define timed_out(revision) (!lease.running || lease.peer_cache >= (revision))

#ifdef NO_WAIT_FOR_DELETED_READERS
#define is_reader(revision) reader_key[revision]
#else
#define is_reader(revision) (reader_key[revision] || lease.saw_deletion)
#endif

/* Node n's wait for the other readers is over. A confirmation that is slow to arrive is a pause. */
#define readers_reached(n, revision) \
  ((n) == LESSEE || !is_reader(revision) || cache[LESSEE] >= (revision) || timed_out(revision))

#ifdef NO_WAIT_BEFORE_REPLY
#define may_reply(n, revision) true
#else
#define may_reply(n, revision) readers_reached(n, revision)
#endif

/* A cache that is loaded afresh may have missed a deletion, so its node acts as if it had just seen one. */
#ifdef NO_WAIT_AFTER_RELOAD
#define ASSUMES_DELETION false
#else
#define ASSUMES_DELETION true
#endif

/* ---- What happens beside the requests ---- */

byte reader_changes;

inline notice(is_deletion) {
  lease.saw_deletion = lease.running && (lease.saw_deletion || is_deletion)
}

active proctype background() {
  do
  /* A watch delivers the next revision. */
  :: d_step { cache[LESSEE] < head -> cache[LESSEE]++; lease.behind = (lease.behind > 0 -> lease.behind - 1 : 0) }
  :: d_step { cache[PEER] < head -> cache[PEER]++; notice(reader_key[cache[PEER] - 1] && !reader_key[cache[PEER]]) }
  /* The peer starts, or reloads its cache after a compaction. */
  :: d_step { cache[PEER] < head -> cache[PEER] = head; notice(ASSUMES_DELETION) }
  /* A barrier finds the key, or the lease runs out. */
  :: d_step { reader_key[head] -> set_lease(true, head - cache[LESSEE], cache[PEER]) }
  :: d_step { lease.running -> set_lease(false, 0, 0) }
  /* Anyone deletes the key, or the lessee puts it again. */
  :: d_step {
       has_room && reader_changes < READER_CHANGES ->
       reader_changes++; commit(); reader_key[head] = !reader_key[head]
     }
  od
}
