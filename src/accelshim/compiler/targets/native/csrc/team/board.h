/* Where a step's leader posts the tasks of a phase, and where other threads take them. */
#pragma once

#include "team/platform.h"

#include <stdatomic.h>

#include "team/team.h"

#pragma GCC visibility push(hidden)

struct as_board {
    /* A thread may read the fields after `untaken` only while it holds a task. Until that is done, they stay. */
    _Alignas(AS_CACHE_LINE) _Atomic int64_t untaken;
    as_work *work;
    const void *context;
    char *workspace;
    int64_t tasks;
    _Alignas(AS_CACHE_LINE) _Atomic int64_t unfinished;
    _Alignas(AS_CACHE_LINE) as_logbook *log; /* in a rehearsal, where the leader does every task itself */
    double logged_until;
};

/* Does tasks until none is left to take. Returns whether there was any. */
int as_help(struct as_board *board, as_team self);

/* A wait starts as zeros. Call this after each look that has found nothing to do. */
typedef struct {
    int64_t spins, is_long;
    double start;
} as_wait;
void as_wait_a_little(as_wait *wait);

/* Logs the time since the last entry. */
void as_log_entry(struct as_board *board, enum as_entry_kind kind, int64_t bytes);

#pragma GCC visibility pop
