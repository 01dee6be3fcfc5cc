/* 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which needs 36 multiplications where the direct form needs 144.

   The output is cut into tiles of 4 x 4 pixels. The 6 x 6 inputs of a tile, and each 3 x 3 filter, are evaluated at
   6 x 6 points, the pairs from 0, 1, -1, 2, -2 and infinity. Each point is then a matmul of tiles by channels by
   filters. A block of tiles is evaluated once, into A panels. Weights are evaluated a slice at a time, just before they
   are used. In three dimensions each plane of the weight is such a filter, on a frame of its own. */
#pragma once

#include "conv/conv.h"
#include "matmul/microkernel.h"
#include "team/stages.h"

#pragma GCC visibility push(hidden)

enum { TILE = 4, SIDE = 6, POINTS = SIDE * SIDE, TAPS = 9, TASK_FILTERS = AS_NR > 32 ? AS_NR : 32 };

/* A packed block is [slice of channels][plane][point][A panel]. A task's sums are [panel][point][tile][filter]. */
typedef struct {
    as_stages stages;
    const as_conv_args *args;
    int64_t across, down, tiles; /* along and down an image, and in the whole batch */
    int64_t block_tiles, slice, task_filters;
    int64_t first_plane, planes;          /* those that meet more than padding */
    int64_t a_step, sum_step, panel_step; /* floats from one point to the next */
    int skipped;                             /* a point at which the input is always 0, or -1 */
    int narrow;                              /* whether weights go a vector at a time, not a panel */
} as_winograd_plan;

AS_INLINE int64_t as_slice_depth(const as_winograd_plan *plan, int64_t channel) {
    return as_min(plan->slice, plan->args->channels - channel / plan->slice * plan->slice);
}

/* Room for a slice's taps and for a row of points' panels. */
AS_INLINE int64_t as_weight_floats(const as_winograd_plan *plan) {
    return as_taps(plan->args) * plan->slice * AS_NR + SIDE * plan->panel_step;
}

/* The sums of a task's filters, which start at `first`. `next` is where the thread's next task starts, if not negative.
 */
void as_sum_points(const as_winograd_plan *plan, float *sums, float *scratch, const float *packed, int64_t tiles,
                   int64_t first, int64_t next);

#pragma GCC visibility pop
