/* A model of how the coordinator moves, as csrc/coordinator/roster.h describes it.
 * test/python/test_model.py checks it with spin.
 *
 * Ranks die, and either end may give up on a connection at any moment, which covers partitions,
 * stopped processes and lost packets alike. Any searching ranks may meet at any standby. Messages
 * arrive late or never.
 *
 * It checks that there are never two jobs: each view that all its ranks receive has only ranks of
 * the last such view, apart from newcomers, whichever coordinators have decided them.
 *
 * One fact about time is assumed. An election waits before it leaves out a rank that may be alive,
 * for longer than that rank trusts a refused connection as the proof of a death.
 *
 * BUG plants a fault that the check must find:
 *   1  an election ignores the proposals that are not known to be installed
 *   2  a tie is enough for a new coordinator
 *   3  a refused connection proves a death however late it comes
 *   4  it proves one after any closed connection, though the old coordinator may be alive
 */
#ifndef RANKS
#define RANKS 4
#endif
#ifndef FIRST /* The job starts with this many ranks. The others are newcomers. */
#define FIRST RANKS
#endif
#ifndef ROSTERS /* The model ends after this many rosters, and allows DEATHS deaths. */
#define ROSTERS 4
#endif
#ifndef DEATHS
#define DEATHS 1
#endif
#ifndef BUG
#define BUG 0
#endif

#define SEARCHING RANKS
#define OUT (RANKS + 1)
#define WAITING (RANKS + 2)
#define NONE 255
#define BIT(n) (1 << (n))
#define HAS(set, n) (((set) >> (n)) & 1)
#define COUNT(s) (HAS(s, 0) + HAS(s, 1) + HAS(s, 2) + HAS(s, 3) + HAS(s, 4))
#define NEWER(a, b) (term_of[a] > term_of[b] || (term_of[a] == term_of[b] && a > b))
#define IS_COORDINATOR(c) (voters[c] != 0)

/* Sets of ranks and of rosters are bit masks. Rosters are numbered as they are proposed. */
byte members_of[ROSTERS], term_of[ROSTERS], rosters = 1;
byte dead, job;

/* What each rank knows: the installed roster, the later ones, and who is gone. */
byte follows[RANKS], installed[RANKS], later[RANKS], gone[RANKS];
byte trusts_refusals;

/* What each coordinator has: the same, its term, its voters and its open proposal. */
byte base[RANKS], inherited[RANKS], known_gone[RANKS];
byte term[RANKS], voters[RANKS], proposal[RANKS], acknowledged[RANKS];

/* These are zero between steps. */
byte i, k, some, in_force, newest, proved;
bool ok;

inline is_quorum(who, which, not_counted, own_term) {
  ok = true;
  for (k : 0 .. ROSTERS - 1) {
    if
    :: HAS(which, k) ->
       i = members_of[k] & ~(not_counted);
       ok = ok && (2 * COUNT(i & (who)) > COUNT(i) ||
                   (2 * COUNT(i & (who)) == COUNT(i) && (i & (who)) != 0 &&
                    (term_of[k] == own_term || BUG == 2)))
    :: else
    fi
  }
}

inline end_step() { i = 0; k = 0; some = 0; in_force = 0; newest = 0; proved = 0; ok = false }

inline stop_coordinating(c) {
  voters[c] = 0; base[c] = 0; inherited[c] = 0; known_gone[c] = 0;
  term[c] = 0; proposal[c] = NONE; acknowledged[c] = 0
}

inline leave(r) {
  follows[r] = OUT; installed[r] = 0; later[r] = 0; gone[r] = 0;
  trusts_refusals = trusts_refusals & ~BIT(r);
  stop_coordinating(r)
}

inline receive_update(to, from) {
  installed[to] = base[from]; gone[to] = known_gone[from];
  later[to] = inherited[from] | (proposal[from] == NONE -> 0 : BIT(proposal[from]))
}

/* Quorum::propose */
inline propose(c) {
  is_quorum(voters[c], BIT(base[c]) | inherited[c], known_gone[c], term[c]);
  if
  :: ok ->
     members_of[rosters] = voters[c]; term_of[rosters] = term[c];
     proposal[c] = rosters; acknowledged[c] = 0; rosters++
  :: else -> leave(c)
  fi
}

/* Election::decide, at the standby of rank c, to which the ranks in `some` have come. */
inline elect(c) {
  newest = installed[c];
  for (i : 0 .. RANKS - 1) {
    if
    :: HAS(some, i) ->
       in_force = in_force | BIT(installed[i]) | (BUG == 1 -> 0 : later[i]);
       proved = proved | gone[i];
       newest = (NEWER(installed[i], newest) -> installed[i] : newest)
    :: else
    fi
  }
  base[c] = newest;
  for (k : 0 .. ROSTERS - 1) {
    in_force = (NEWER(base[c], k) -> in_force & ~BIT(k) : in_force);
    newest = (HAS(in_force, k) && NEWER(k, newest) -> k : newest)
  }
  some = some & members_of[newest];
  proved = (HAS(trusts_refusals, c) || BUG == 3 -> proved | (dead & members_of[newest]) : proved);
  is_quorum(some, in_force, proved, NONE);
  if
  :: ok && HAS(some, c) ->
     for (i : 0 .. RANKS - 1) { follows[i] = (HAS(some, i) -> c : follows[i]) }
     trusts_refusals = 0;
     inherited[c] = in_force & ~BIT(base[c]); known_gone[c] = proved;
     term[c] = term_of[newest] + 1; voters[c] = some;
     propose(c)
  :: else -> base[c] = 0
  fi
}

proctype Rank(byte r) {
end:
  do
  /* It dies. Those who still follow it and hear from it see their connections close. */
  :: d_step {
       COUNT(dead) < DEATHS && follows[r] < OUT ->
       dead = dead | BIT(r);
       for (i : 0 .. RANKS - 1) {
         if
         :: i != r && follows[i] == r && HAS(voters[r], i) ->
            follows[i] = SEARCHING; trusts_refusals = trusts_refusals | BIT(i)
         :: else
         fi
       }
       /* Its own coordinator's probe is refused. */
       if
       :: follows[r] < RANKS && follows[r] != r && HAS(voters[follows[r]], r) ->
          known_gone[follows[r]] = known_gone[follows[r]] | BIT(r)
       :: else
       fi;
       leave(r); end_step()
     }
  /* It gives up on its coordinator. */
  :: d_step {
       follows[r] < RANKS && follows[r] != r ->
       follows[r] = SEARCHING;
       trusts_refusals = (BUG == 4 -> trusts_refusals | BIT(r) : trusts_refusals)
     }
  /* It receives its coordinator's latest update, and its acknowledgement may arrive. */
  :: atomic {
       follows[r] < RANKS && HAS(voters[follows[r]], r) ->
       k = follows[r];
       receive_update(r, k);
       if
       :: proposal[k] != NONE -> acknowledged[k] = acknowledged[k] | BIT(r)
       :: skip
       fi;
       k = 0
     }
  /* As coordinator, it installs a roster that all have acknowledged. */
  :: d_step {
       IS_COORDINATOR(r) && proposal[r] != NONE && acknowledged[r] == voters[r] ->
       base[r] = proposal[r]; inherited[r] = 0; proposal[r] = NONE; acknowledged[r] = 0;
       known_gone[r] = known_gone[r] & members_of[base[r]]
     }
  /* As coordinator, it gives up on some ranks, or enrolls a newcomer. */
  :: atomic {
       IS_COORDINATOR(r) && rosters < ROSTERS ->
       select (some : 1 .. BIT(RANKS) - 1);
       d_step {
         for (i : 0 .. RANKS - 1) { k = (some == BIT(i) && follows[i] == WAITING -> i : k) }
         if
         :: k != 0 ->
            follows[k] = r; voters[r] = voters[r] | some; job = job | some;
            propose(r)
         :: k == 0 && !HAS(some, r) && (some & ~voters[r]) == 0 ->
            voters[r] = voters[r] & ~some;
            propose(r)
         :: else
         fi;
         end_step()
       }
     }
  /* As coordinator, it decides a view of all its voters, and they receive it after its update. */
  :: d_step {
       IS_COORDINATOR(r) ->
       if
       :: proposal[r] == NONE -> ok = true
       :: else ->
          is_quorum(acknowledged[r], BIT(base[r]) | inherited[r] | BIT(proposal[r]),
                    known_gone[r], term[r])
       fi;
       for (i : 0 .. RANKS - 1) { ok = ok && (!HAS(voters[r], i) || follows[i] == r) }
       if
       :: ok ->
          assert((voters[r] & ~job) == 0);
          job = voters[r];
          for (i : 0 .. RANKS - 1) {
            if
            :: HAS(job, i) -> receive_update(i, r)
            :: else
            fi
          }
       :: else
       fi;
       end_step()
     }
  /* Its standby holds an election among any of the ranks that are searching. */
  :: atomic {
       follows[r] == SEARCHING && rosters < ROSTERS ->
       select (some : 1 .. BIT(RANKS) - 1);
       d_step {
         ok = HAS(some, r);
         for (i : 0 .. RANKS - 1) { ok = ok && (!HAS(some, i) || follows[i] == SEARCHING) }
         if
         :: ok -> elect(r)
         :: else
         fi;
         end_step()
       }
     }
  od
}

init {
  atomic {
    job = BIT(FIRST) - 1; members_of[0] = job; voters[0] = job;
    for (i : 0 .. RANKS - 1) {
      follows[i] = (i < FIRST -> 0 : WAITING);
      proposal[i] = NONE;
      run Rank(i)
    }
    i = 0
  }
}
