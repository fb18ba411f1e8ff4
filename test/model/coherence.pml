/*
 * Promise 2 under read leases. Once any reply has shown a version, be it a write's or a read's, no request that starts
 * later sees an older one. The version stands for any record in etcd.
 */

#define REVISIONS 4
#define READER_CHANGES REVISIONS

byte version[REVISIONS + 1];
#define carry_over() version[head] = version[head - 1]

#include "cluster.pml"

byte shown; /* The newest version that any client has been told of. */

#ifdef NO_WAIT_BEFORE_READ_REPLY
#define READS_SKIP_THE_WAIT true
#else
#define READS_SKIP_THE_WAIT false
#endif

inline change() {
  commit();
  version[head]++
}

inline reply() {
  d_step {
    may_reply(me, revision) || (is_read && READS_SKIP_THE_WAIT) ->
    shown = (answer > shown -> answer : shown);
    answer = 0; revision = 0; is_read = false
  }
}

proctype server(byte me) {
  byte owed;     /* What clients had been told when the request arrived. */
  byte answer;
  byte revision; /* First the one that the cache must reach, then the one that the reply vouches for. */
  bool is_read;

  do
  :: d_step { is_read = true; owed = shown; revision = head };
     d_step {
       is_fresh(me, revision) ->
       revision = cache[me];
       answer = version[revision];
       assert(answer >= owed);
       owed = 0
     };
     reply()

  :: d_step { has_room -> change(); answer = version[head]; revision = head };
     d_step { cache[me] >= revision -> revision = cache[me] };
     reply()
  od
}

/* Another request, on any node, whose change is committed and not yet answered. */
proctype unanswered() {
  do
  :: d_step { has_room -> change() }
  od
}

init {
  atomic { run server(PEER); run server(LESSEE); run unanswered() }
}
