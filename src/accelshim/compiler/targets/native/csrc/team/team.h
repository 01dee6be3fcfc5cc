/* How the threads of one step work together. */
#pragma once

#include "kernels.h"

/* Waits for the whole team. Every thread must call it equally often. */
void as_barrier(const as_team *team);

/* Hands out work to whichever thread is free:

       for (int64_t task = team->id; task < tasks; task = as_next_task(team))

   At most one such loop may run between two barriers. */
int64_t as_next_task(const as_team *team);

/* Claims the task to do after `task`, so that its memory can be fetched ahead. Near the end of the `total`, where that
   would leave other threads idle, it returns -1. */
static inline int64_t as_claim_early(const as_team *team, int64_t task, int64_t total) {
    return task + 3 * (team->size - 1) < total ? as_next_task(team) : -1;
}
