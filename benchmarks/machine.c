/* The limits of a CPU: multiply-adds that need no memory, and reads that need no arithmetic. */
#include "int8/dot.h"

enum { CHAINS = 12, STREAMS = 4, LINE_FLOATS = 16, FETCH_AHEAD_FLOATS = 128 };

int64_t flops_per_round(void) { return 2 * CHAINS * AS_LANES; }

float multiply_add(int64_t rounds, float factor) {
    as_vec sums[CHAINS], total = {0};
    AS_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = as_splat(factor * (float)i);
    for (int64_t round = 0; round < rounds; round++)
        AS_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    AS_UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
    return as_sum_lanes(total);
}

int64_t integer_ops_per_round(void) { return 2 * CHAINS * AS_LANES * LANE_VALUES; }

int32_t integer_dots(int64_t rounds, int32_t factor) {
    as_ivec sums[CHAINS], factors = as_lane_index() + factor, total = {0};
    AS_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = factors + i;
    for (int64_t round = 0; round < rounds; round++)
        AS_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = add_dot(sums[i], factors, factors);
    AS_UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
    return total[0];
}

/* Several streams at once keep more reads in flight than one does. */
float read_all(const float *data, int64_t count) {
    as_vec sums[STREAMS] = {0}, total = {0};
    int64_t length = count / STREAMS;
    for (int64_t at = 0; at + FETCH_AHEAD_FLOATS < length; at += LINE_FLOATS) {
        AS_UNROLL for (int i = 0; i < STREAMS; i++) {
            __builtin_prefetch(data + i * length + at + FETCH_AHEAD_FLOATS, 0, 2);
            AS_UNROLL for (int j = 0; j < LINE_FLOATS; j += AS_LANES) sums[i] += as_load(data + i * length + at + j);
        }
    }
    AS_UNROLL for (int i = 0; i < STREAMS; i++) total += sums[i];
    return as_sum_lanes(total);
}
