/* Passes over one row of scores or probabilities. */
#pragma once

#include "vec.h"

enum { RUN = 4 * AS_LANES }; /* how many floats are passed over at a time, where none is of interest */

/* Whether none of a run is NaN or greater than `limit`. */
AS_INLINE int run_is_within(const float *run, float limit) {
    as_ivec within = as_load(run) <= limit;
    for (int at = AS_LANES; at < RUN; at += AS_LANES) within &= as_load(run + at) <= limit;
    union { as_ivec lanes; uint64_t pairs[AS_LANES / 2]; } bits = {within};
    uint64_t all = UINT64_MAX;
    AS_UNROLL for (int i = 0; i < AS_LANES / 2; i++) all &= bits.pairs[i];
    return all == UINT64_MAX;
}

/* The first index from `at` on whose value is NaN or greater than `limit`, or else `end`. */
AS_INLINE int64_t next_above(const float *values, int64_t at, int64_t end, float limit) {
    if (at < end && !(values[at] <= limit)) return at;
    while (at + RUN <= end && run_is_within(values + at, limit)) at += RUN;
    while (at < end && values[at] <= limit) at++;
    return at;
}

/* Sets to `fill` each score whose key is less than `least`. */
AS_OUTLINE void cut(float *scores, const float *keys, int64_t size, float least, float fill) {
    int64_t at = 0;
    for (; at + AS_LANES <= size; at += AS_LANES)
        as_store(scores + at, as_select(as_load(keys + at) < least, as_splat(fill), as_load(scores + at)));
    for (; at < size; at++)
        if (keys[at] < least) scores[at] = fill;
}

/* Puts `value` in place of the least of a heap of k. */
AS_INLINE void replace_least(float *heap, int64_t k, float value) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < k; at = child) {
        child += child + 1 < k && heap[child + 1] < heap[child];
        if (value <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

/* NaN if the row has one. */
AS_OUTLINE float kth_greatest(const float *scores, int64_t size, int64_t k, float *heap) {
    for (int64_t i = 0; i < k; i++) heap[i] = -AS_INFINITY;
    for (int64_t at = 0; (at = next_above(scores, at, size, heap[0])) < size; at++) {
        if (scores[at] != scores[at]) return scores[at];
        replace_least(heap, k, scores[at]);
    }
    return heap[0];
}
