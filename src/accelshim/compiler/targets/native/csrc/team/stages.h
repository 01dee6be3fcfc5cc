/* Schedules work that comes in blocks: each block is packed into a buffer, in parts, and then used by several tasks.

   With many blocks a thread takes whole ones and nobody waits. With few, and for those left over, the team packs some
   in one phase, and shares out their tasks in the next. Either way the buffers are bounded, however many blocks there are. */
#pragma once

#include "team/team.h"
#include "vec.h"

#pragma GCC visibility push(hidden)

typedef struct as_stages as_stages;
struct as_stages {
    int64_t blocks, parts, tasks;          /* parts and tasks of one block; there may be no parts */
    int64_t last_tasks;                    /* how many of them must come after all the others */
    int64_t packed_floats, private_floats; /* one block's buffer, and one thread's */
    int64_t pack_bytes, use_bytes;         /* what one block's parts and tasks read and write, beside its buffer */
    void (*pack)(const as_stages *self, int64_t block, int64_t part, float *packed, float *own);
    /* `next` is the task that this thread does afterwards, or -1. */
    void (*use)(const as_stages *self, int64_t block, int64_t task, int64_t next, const float *packed, float *own);
};

/* The size of near equal pieces of `total`, none above `most` unless `grain` is. */
AS_INLINE int64_t as_even_pieces(int64_t total, int64_t most, int64_t grain) {
    return as_max(grain, as_round_up(as_ceil_div(total, as_max(1, as_ceil_div(total, most))), grain));
}

/* Whether there are enough blocks for threads to take whole ones, given the room. */
int as_takes_whole_blocks(int64_t blocks, int64_t threads);

int64_t as_stages_bytes(const as_stages *stages, int64_t threads);
void as_run_stages(const as_team *team, const as_stages *stages);

#pragma GCC visibility pop
