/*
 * The protocol of src/pool/fleet, for spin. docs/fleet.md defines the terms.
 *
 * Three proxies serve one key from a server, or from its stand-in. They share one witness, since
 * each witness holds a whole copy. A value is the number of the write that made it, and a step is
 * one round trip. A proxy's writing, reading and delivering run side by side, as in the code. Each
 * may stop at any step, which covers a proxy that is killed and every partition from the server.
 *
 * Time is `overdue`: the newest write that was acknowledged over a second ago.
 *
 * -DWITHOUT_x removes one step of the protocol, which must break an assertion.
 */

/* A reading changes nothing that another proxy sees, so in long runs one reader speaks for all. */
#ifndef READERS
#define READERS 3
#endif
/* One proxy has the lock, and another has taken it over. */
#ifndef DELIVERERS
#define DELIVERERS 2
#endif
#ifndef WRITES
#define WRITES 2
#endif
/* Writers beside the key's own. They post other keys, to the same notices. */
#ifndef RIVALS
#define RIVALS 0
#endif
#ifndef EVICTIONS
#define EVICTIONS 0
#endif
/* A writer that needs more than these never replies. Both count from 1. */
#ifndef NOTICES
#define NOTICES 2
#endif
#define SEGMENTS 3

#define MISS 0
#define is_fresh(value, write) (value == MISS || value >= write)

byte server = 1, stand_in = MISS;
byte begun = 1, acknowledged = 1, overdue = 1;

/* The witness. The board has a bit for each notice. */
#define CLOSED 255
mtype = { OUR_KEY, OTHER_KEY, AWAITED };
typedef Notice { byte head, done; mtype segment[SEGMENTS + 1] };
Notice notice[NOTICES + 1];
byte board, opened, evictions;
#define is_listed(n, lines) (((lines) >> (n)) & 1)
#define is_behind(n) (notice[n].head != CLOSED && notice[n].head > notice[n].done)

/* The newest write that was acknowledged when each proxy's clearing reading began, or 0. */
byte clearance[READERS];
/* The first reader's last reading found no notice, and the board still has the same token. */
bool is_quiet;
/* It got a stale value beside its reading, and has no news that would make it ask again. */
bool holds_stale;
/* This write left the stand-in's copy stale, and no reading since has seen that delivered. */
byte left_stale;

hidden byte i;

inline change_board(lines) {
  board = lines;
#ifndef WITHOUT_NEWS
  is_quiet = false; holds_stale = false;
#endif
  skip
}

/* The promise. A client may ask any proxy at any time, and any proxy may fail over. */
active proctype client() {
  do
  :: d_step {
       assert(is_fresh(stand_in, overdue));
       for (i : 0 .. READERS - 1) {
         assert(clearance[i] == 0 || is_fresh(server, overdue));
         /* After a start, a pause or a return, the reading is new, and so there is no second. */
         assert(is_fresh(server, clearance[i]))
       }
       skip
     }
  od
}

active proctype world() {
  do
  /* A second outlasts a clearance, and is enough for a writer's last reading and its delivery. */
  :: d_step {
       overdue < acknowledged && left_stale == 0;
       overdue++;
#ifndef WITHOUT_EXPIRY
       for (i : 0 .. READERS - 1) { clearance[i] = (clearance[i] < overdue -> 0 : clearance[i]) }
#endif
       skip
     }
#if EVICTIONS
  /* The promise ends if it takes an acknowledged write along. One being posted must survive. */
  :: d_step {
       evictions < EVICTIONS && board != 0 && is_fresh(server, acknowledged) &&
         (stand_in == MISS || stand_in > acknowledged);
       evictions++; change_board(0)
     }
#endif
  od
}

mtype = { IDLE, OPEN, LIST, NUMBER, STORE, CHECK };

inline reply() {
  acknowledged = (write > 0 -> write : acknowledged);
  step = IDLE; write = 0; n = 0; number = 0; spent = 0
}

/* The newest notice on the board, unless that one has just been found closed or unlisted. */
inline find_newest(found) {
  found = 0;
  for (i : 1 .. NOTICES) { found = (is_listed(i, board) -> i : found) }
  found = (found == spent -> 0 : found)
}

/* post.rs. Writes of one key do not overlap, and each goes through any of the proxies. */
proctype writer(mtype key) {
  mtype step = IDLE;
  byte write, n, number, spent;
  bool has_posted;
  do
  /* The server takes the write. It needs no clearance, since one may leave beside a reading. */
  :: d_step {
       step == IDLE && key == OUR_KEY && begun <= WRITES;
       begun++; server = begun; acknowledged = begun;
#ifndef WITHOUT_LAST_READING
       left_stale = (stand_in == MISS -> 0 : begun)
#endif
     }
  /* The server is out of reach, so the stand-in takes the write. */
  :: atomic {
       step == IDLE && (key == OUR_KEY -> begun <= WRITES : !has_posted);
       if
       :: key == OUR_KEY -> begun++; write = begun; stand_in = write
       :: else -> has_posted = true
       fi;
#ifdef WITHOUT_WAIT_FOR_POST
       acknowledged = begun;
#endif
       /* Its proxy may remember any earlier notice. */
       select(n : 0 .. opened);
       step = (n == 0 -> OPEN : NUMBER)
     }
  :: d_step {
       step == OPEN;
       find_newest(n);
       step = (n == 0 -> LIST : NUMBER)
     }
  :: d_step {
       step == LIST && opened < NOTICES;
       find_newest(n);
       if
       :: n == 0 -> opened++; n = opened; change_board(board | 1 << n)
       :: else
       fi;
       step = NUMBER
     }
  :: d_step {
       step == NUMBER && notice[n].head != SEGMENTS;
       if
       :: notice[n].head == CLOSED ->
#ifdef WITHOUT_REOPENING
          step = STORE
#else
          spent = n; n = 0; step = OPEN
#endif
       :: else ->
          notice[n].head++; number = notice[n].head; spent = 0;
          notice[n].segment[number] = AWAITED; step = STORE
       fi
     }
  :: d_step { step == STORE; notice[n].segment[number] = key; number = 0; step = CHECK }
  :: d_step {
       step == CHECK;
       if
#ifndef WITHOUT_CHECK
       :: !is_listed(n, board) && notice[n].head != CLOSED -> spent = n; n = 0; step = OPEN
#endif
       :: else -> reply()
       fi
     }
  /* Killed. The promise does not cover a copy of a write that got no reply. */
  :: d_step {
       step != IDLE;
#ifndef WITHOUT_WAIT_FOR_POST
       stand_in = (stand_in == write -> MISS : stand_in);
#endif
       notice[n].segment[number] = 0;
       write = 0; reply()
     }
  od
}

mtype = { COUNTERS, BEHIND };

inline end_reading() { step = IDLE; known = 0; lines = 0; n = 0; head = 0 }

inline clear() {
  assert(me != 0 || !holds_stale);
  clearance[me] = (known < overdue -> 0 : known);
  left_stale = (known < left_stale -> left_stale : 0);
  end_reading()
}

/* reader.rs and clearance.rs. */
proctype reader(byte me) {
  mtype step = IDLE;
  byte known, lines, n, head;
  do
  /* After a pause a get leaves beside the reading, and may be answered before it. */
  :: d_step {
       step == IDLE && me == 0 && is_quiet && !is_fresh(server, acknowledged);
       holds_stale = true
     }
  /* Using the old clearance meanwhile would show nothing that reading later does not. */
  :: d_step {
       step == IDLE;
       clearance[me] = 0; known = acknowledged; lines = board;
       is_quiet = (me == 0 -> board == 0 : is_quiet);
       if
       :: board == 0 -> clear()
       :: else -> step = COUNTERS
       fi
     }
  :: d_step {
       step == COUNTERS;
       for (i : 1 .. NOTICES) {
         if
         :: is_listed(i, lines) && is_behind(i) -> assert(n == 0); n = i
         :: else
         fi
       }
       if
       :: n == 0 -> clear()
       :: else -> head = notice[n].head; lines = 0; step = BEHIND
       fi
     }
  /* A later reading finds that much delivered, whatever has been posted since. */
  :: d_step {
       step == BEHIND && (!is_listed(n, board) || !is_behind(n) || notice[n].done >= head);
       clear()
     }
  /* Killed and replaced, or tired of waiting. */
  :: d_step { step != IDLE; end_reading() }
  od
}

mtype = { SEGMENT, DELETE, RELEASE, ADVANCE, HEAD, CLOSE, UNLIST };

inline rest() { step = IDLE; n = 0; head = 0; done = 0 }

inline advance() { notice[n].done = (notice[n].done > done -> notice[n].done : done + 1) }

/* deliver.rs, in whichever proxy reaches the server. */
active [DELIVERERS] proctype deliverer() {
  mtype step = IDLE;
  byte n, head, done;
  do
  :: atomic {
       step == IDLE && board != 0;
       if
       :: is_listed(1, board) -> n = 1
       :: is_listed(2, board) -> n = 2
       :: is_listed(3, board) -> n = 3
       fi;
       if
       :: notice[n].head == CLOSED -> step = UNLIST
       :: else ->
          head = notice[n].head; done = notice[n].done;
          step = (done < head -> SEGMENT : HEAD)
       fi
     }
  :: d_step {
       step == SEGMENT;
       if
       :: notice[n].segment[done + 1] == OUR_KEY ->
#ifdef WITHOUT_DONE_LAST
          advance();
#endif
          step = DELETE
       :: notice[n].segment[done + 1] == OTHER_KEY -> step = ADVANCE
       :: else ->
          if
          /* Another proxy has delivered it. */
          :: notice[n].done > done -> rest()
#ifndef WITHOUT_GAP
          /* A writer that lives stores its segment before the wait is over. */
          :: notice[n].done <= done && notice[n].segment[done + 1] == AWAITED
#endif
          :: else -> step = ADVANCE
          fi
       fi
     }
  :: d_step {
       step == DELETE;
#ifndef WITHOUT_DELETE
       server = MISS;
#endif
       step = RELEASE
     }
  :: d_step {
       step == RELEASE;
#ifndef WITHOUT_RELEASE
       stand_in = MISS;
#endif
       step = ADVANCE
     }
  :: d_step {
       step == ADVANCE;
       advance(); done++; notice[n].segment[done] = 0;
       step = (done < head -> SEGMENT : HEAD)
     }
  /* A head only grows, so its value serves as its CAS token. */
  :: d_step {
       step == HEAD;
       if
       :: notice[n].head == CLOSED -> head = 0; done = 0; step = UNLIST
       :: notice[n].head <= done -> head = notice[n].head; done = 0; step = CLOSE
       :: else -> rest()
       fi
     }
  :: d_step {
       step == CLOSE;
       if
#ifndef WITHOUT_CAS
       :: notice[n].head != head -> rest()
#endif
       :: else -> notice[n].head = CLOSED; head = 0; step = UNLIST
       fi
     }
  :: d_step {
       step == UNLIST;
       if
       :: is_listed(n, board) -> change_board(board & ~(1 << n))
       :: else
       fi;
       rest()
     }
  /* Killed, or cut off from the server or the witness. */
  :: d_step { step != IDLE; rest() }
  od
}

init {
  byte me;
  atomic {
    for (me : 0 .. READERS - 1) { run reader(me) }
    run writer(OUR_KEY);
#if RIVALS
    run writer(OTHER_KEY)
#endif
  }
}
