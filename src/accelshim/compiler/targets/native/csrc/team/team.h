/* How the threads of a team share a step's work.

   One thread, the step's leader, runs the step's function. That cuts the work into phases, and a phase into tasks,
   which go to whichever threads are free. A phase ends when its tasks are done, whoever did them: nobody waits for a
   thread that holds no task, and a phase of one task involves no other thread at all. */
#pragma once

#include "vec.h"

/* Task `index` of `count`. `next` is the one that this thread does afterwards, or -1 if that is not known. */
typedef struct {
    int64_t index, count, next;
} as_task;

/* `team` is the view of the thread that does the task. */
typedef void as_work(const as_team *team, const void *context, as_task task);

/* Runs a phase, and returns when all its tasks are done. `bytes` is about what they read and write outside the
   workspace; only a rehearsal looks at it. */
void as_share(const as_team *team, as_work *work, const void *context, int64_t tasks, int64_t bytes);

/* How many tasks to make of `units` like pieces of work that touch `bytes` in all. Little work is not worth another
   thread's time. Much work gets several tasks for each thread, so that a slow thread can do fewer. */
AS_INLINE int64_t as_tasks_for(const as_team *team, int64_t units, int64_t bytes) {
    enum { LEAST_BYTES = 16 << 10, AMPLE_BYTES = 512 << 10, MOST_EACH = 16 };
    int64_t each = team->size == 1 ? 1 : AS_CLAMP(bytes / AMPLE_BYTES / team->size, 1, MOST_EACH);
    return as_min(as_min(units, each * team->size), as_max(1, bytes / LEAST_BYTES));
}

/* A phase of as many tasks as that says. Each finds its units with as_split. */
AS_INLINE void as_share_evenly(const as_team *team, as_work *work, const void *context, int64_t units, int64_t bytes) {
    as_share(team, work, context, as_tasks_for(team, units, bytes), bytes);
}

/* A task's part of [0, count). Parts are near equal, start at multiples of `grain`, and may be empty. */
AS_INLINE as_range as_split(as_task task, int64_t count, int64_t grain) {
    int64_t units = as_ceil_div(count, grain);
    int64_t begin = as_ceil_div(units * task.index, task.count), end = as_ceil_div(units * (task.index + 1), task.count);
    return (as_range){as_min(begin * grain, count), as_min(end * grain, count)};
}

/* The fewest things of `tasks` tasks each that the threads can share equally. */
AS_INLINE int64_t as_even_count(int64_t tasks, int64_t threads) {
    int64_t count = 1;
    while (count * tasks % threads) count++;
    return count;
}

/* The same team, with the workspace from this byte on. */
AS_INLINE as_team as_after(const as_team *team, int64_t bytes) {
    as_team rest = *team;
    rest.workspace += bytes;
    return rest;
}

/* The thread as a team of its own, for a task that is a whole kernel. Each thread has `bytes` of the workspace. */
AS_INLINE as_team as_alone(const as_team *team, int64_t bytes) {
    return (as_team){.size = 1, .status = team->status, .workspace = team->workspace + team->id * bytes};
}
