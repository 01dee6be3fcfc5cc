/* The template of an as_quantizer that keeps to the limits of short_sums.h.

   The first HALF vectors of a rotated chunk go into the lanes' low halves, and the others into the high ones. Of each
   half, the figure for a group stands in all the lanes of its set. */
#include "int8/rows.h"
#include "int8/short_sums.h"

enum { HALF = VECTORS / 2, SET_BITS = 2 };

/* Rows are scaled to a known size first, so that their squares neither overflow nor vanish. */
AS_INLINE as_vec squared_norms(const as_vec x[HALF], float factor) {
    as_vec sums;
    AS_UNROLL for (int i = 0; i < HALF; i++) {
        as_vec scaled = x[i] * factor;
        sums = i ? sums + scaled * scaled : scaled * scaled;
    }
    AS_UNROLL for (int bit = SET_BITS; 1 << bit < AS_LANES; bit++) sums += partners(sums, bit);
    return sums;
}

/* The greatest magnitude among each group's values, and the sums of the pairs that are multiplied together. */
AS_INLINE as_vec greatest_pairs(const as_vec x[HALF]) {
    as_vec greatest;
    AS_UNROLL for (int i = 0; i < LANE_VECTORS; i++) {
        as_vec a = x[i], b = x[i + LANE_VECTORS], pair = as_greater(greater_magnitude(a, b), as_abs(a + b));
        greatest = i ? as_greater(greatest, pair) : pair;
    }
    AS_UNROLL for (int bit = SET_BITS; 1 << bit < AS_LANES; bit++) greatest = as_greater(greatest, partners(greatest, bit));
    return greatest;
}

AS_INLINE as_vec square_root(as_vec x) {
#if AS_X86
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#else
    AS_UNROLL for (int i = 0; i < AS_LANES; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
    return x;
}

/* Each group's least multiplier that keeps it to the limits, plus ROUNDER. Adding just over a half rounds it up. */
AS_INLINE as_vec multipliers_of(const as_vec x[HALF], float factor) {
    as_vec for_pairs = greatest_pairs(x) * (factor * (TOKEN_NORM / 127.0f));
    return as_greater(square_root(squared_norms(x, factor)), for_pairs) + 0.51f + ROUNDER;
}

AS_INLINE void round_chunk(int32_t *to, const as_vec x[VECTORS], const as_vec multipliers[2], float factor) {
    as_vec factors[2];
    AS_UNROLL for (int half = 0; half < 2; half++) factors[half] = factor * TOKEN_NORM / (multipliers[half] - ROUNDER);
    as_ivec excess = {0}, bias = (as_ivec)((as_uvec){0} + 0x80808080u);
    AS_UNROLL for (int i = 0; i < LANE_VECTORS; i++) {
        as_uvec lanes = {0};
        AS_UNROLL for (int part = 0; part < LANE_VALUES; part++)
            lanes = with_value(lanes, (as_uvec)(x[i + part * LANE_VECTORS] * factors[part / 2] + ROUNDER), part);
        as_store((float *)to + i * AS_LANES, (as_vec)lanes);
        excess = add_dot(excess, bias, (as_ivec)lanes);
    }
    AS_UNROLL for (int bit = SET_BITS; 1 << bit < AS_LANES; bit++)
        excess = (as_ivec)((as_halves)excess + (as_halves)partners((as_vec)excess, bit));
    as_halves offsets = -(as_halves)excess;
    as_uvec both = ((as_uvec)multipliers[0] & 0xffff) | (as_uvec)multipliers[1] << 16;
    __builtin_memcpy(to + OFFSETS, &offsets, 4 * SETS), __builtin_memcpy(to + MULTIPLIERS, &both, 4 * SETS);
}

/* Neither limit asks for more than 3 times a row's greatest magnitude, which is thus the greatest multiplier. The
   rotation makes a row 8 times longer, which its scale undoes. */
static void quantize_tokens(const as_quantizing *job) {
    _Static_assert(GROUP_VALUES <= 3 * 3 && 2 * TOKEN_NORM <= 3 * 127, "a multiplier would be too great");
    as_vec rotated[AS_INT8_SLICE / AS_LANES], multipliers[2 * AS_INT8_SLICE / AS_ROTATED];
    for (int64_t i = 0; i < job->rows; i++) {
        float largest = rotate_row(rotated, job, i);
        float factor = largest < LEAST_MAGNITUDE ? 0 : MOST_MULTIPLIER / 3.0f / largest;
        job->scales[i] = largest < LEAST_MAGNITUDE ? 0 : largest * (3.0f / (8 * MOST_MULTIPLIER * TOKEN_NORM));
        for (int64_t half = 0; half < 2 * job->chunks; half++) multipliers[half] = multipliers_of(rotated + half * HALF, factor);
        int32_t *to = job->lanes + i * job->row_step;
        for (int64_t chunk = 0; chunk < job->chunks; chunk++, to += job->chunk_step)
            round_chunk(to, rotated + chunk * VECTORS, multipliers + 2 * chunk, factor);
    }
}

/* By how much a row of weights, times `factor`, must still be shrunk for the sake of its norms. */
AS_INLINE float weights_excess(const as_vec *x, int64_t chunks, float factor) {
    as_vec greatest = as_splat(WEIGHT_NORM * WEIGHT_NORM);
    for (; chunks--; x += VECTORS)
        greatest = as_greater(as_greater(squared_norms(x, factor), squared_norms(x + HALF, factor)), greatest);
    return __builtin_sqrtf(as_max_lanes(greatest)) * (1.0f / WEIGHT_NORM);
}

/* Three rows are under way at a time, which hides the time that it takes to work out a scale. */
static void quantize_weights(const as_quantizing *job) {
    as_vec rotated[3][AS_INT8_SLICE / AS_LANES];
    float factors[3];
    for (int64_t i = 0; i < job->rows + 2; i++) {
        if (i < job->rows) {
            float largest = rotate_row(rotated[i % 3], job, i);
            factors[i % 3] = largest < LEAST_MAGNITUDE ? 0 : 127 / largest;
            job->scales[i] = largest < LEAST_MAGNITUDE ? 0 : largest * (1.0f / (8 * 127));
        }
        int64_t second = i - 1, third = i - 2;
        if (second >= 0 && second < job->rows) {
            float excess = weights_excess(rotated[second % 3], job->chunks, factors[second % 3]);
            factors[second % 3] /= excess, job->scales[second] *= excess;
        }
        if (third >= 0)
            round_row(job->lanes + third * job->row_step, job->chunk_step, rotated[third % 3], job->chunks, factors[third % 3], 1);
    }
}

void AS_NAME(const as_quantizing *job) { (job->offsets ? quantize_tokens : quantize_weights)(job); }
