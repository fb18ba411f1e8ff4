/*
 * Promise 4 within one arena (file-reader.ts, allocator.ts, block-usage.ts). A read takes no lock, so the block that it
 * has located may be freed and written again before the device answers. One node owns the arena, and either reads.
 */

#define REVISIONS 3
#define READER_CHANGES 1

#ifndef OWNER
#define OWNER PEER
#endif
#define BLOCKS 2
#define HOLE BLOCKS
#define FOREIGN 255

/* The file's one extent. Each write has its own stamp, and fills its block with that. It starts in block 0. */
byte extent[REVISIONS + 1];
byte stamp[REVISIONS + 1];
#define carry_over() extent[head] = extent[head - 1]; stamp[head] = stamp[head - 1]

#include "cluster.pml"

byte disk[BLOCKS];
byte usage;         /* The revision that the owner's bitmap shows. It has a watch of its own. */
byte freed[BLOCKS]; /* The revision at which that watch saw each block lose its extent. */

#if defined(NO_WAIT_BEFORE_REUSE)
#define may_reuse(revision) (cache[OWNER] >= (revision))
#elif defined(NO_OWN_CACHE_BEFORE_REUSE)
#define may_reuse(revision) readers_reached(OWNER, revision)
#else
#define may_reuse(revision) (cache[OWNER] >= (revision) && readers_reached(OWNER, revision))
#endif

#define is_free(block) (extent[usage] != (block) && may_reuse(freed[block]))

#if defined(NO_CHECK_AFTER_READ)
#define still_holds(n, located) true
#elif defined(NO_STAMP_IN_CHECK)
#define still_holds(n, located) (extent[cache[n]] == extent[located])
#else
#define still_holds(n, located) (extent[cache[n]] == extent[located] && stamp[cache[n]] == stamp[located])
#endif

proctype bitmap() {
  do
  :: d_step {
       usage < head ->
       usage++;
       if
       :: extent[usage - 1] != extent[usage] && extent[usage - 1] != HOLE -> freed[extent[usage - 1]] = usage
       :: else
       fi
     }
  /* The owner has just claimed the arena, or its watch was compacted. A scan does not tell when a block was freed. */
  :: d_step {
       usage < head ->
       usage = head;
#ifndef NO_WAIT_AFTER_SCAN
       freed[0] = head; freed[1] = head
#endif
     }
  od
}

proctype writer() {
  byte block, revision;

  do
  :: if
     :: d_step { is_free(0) -> block = 0 }
     :: d_step { is_free(1) -> block = 1 }
     fi;
     if
     /* For another file, which is then removed, or whose data is dropped unpublished. */
     :: d_step { disk[block] = FOREIGN; block = 0 }
     :: d_step { disk[block] = stamp[head] + 1 };
        d_step { has_room -> commit(); extent[head] = block; stamp[head]++; block = 0; revision = head };
        /* The block stays held until the bitmap shows its extent. */
        d_step { usage >= revision -> revision = 0 }
     fi
  od
}

/* Whoever has the file's lock deletes extents in anyone's arena. */
proctype truncater() {
  do
  :: d_step { has_room && extent[head] != HOLE -> commit(); extent[head] = HOLE }
  od
}

/* Reads change nothing, so one at a time covers any number. */
proctype reader() {
  byte me, located, data, answered;

  select(me : 0 .. 1);
  do
  :: d_step { extent[cache[me]] != HOLE -> located = cache[me] };
     d_step { data = disk[extent[located]]; answered = head };
     d_step {
       is_fresh(me, answered) ->
       assert(!still_holds(me, located) || data == stamp[located]);
       located = 0; data = 0; answered = 0
     }
  od
}

init {
  atomic { run bitmap(); run writer(); run truncater(); run reader() }
}
