/* How the threads of one step work together. */
#ifndef AS_TEAM_H
#define AS_TEAM_H

#include "kernels.h"

/* Waits for the whole team. Every thread must call it equally often. */
void as_barrier(const as_team *team);

/* Hands out work to whichever thread is free:

       for (int64_t task = team->id; task < tasks; task = as_next_task(team))

   At most one such loop may run between two barriers. */
int64_t as_next_task(const as_team *team);

#endif
