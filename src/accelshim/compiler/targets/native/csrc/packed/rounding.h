/* Rounds a row of a to bytes, a run at a time, for the templates that multiply a weight's own codes in integers. */
#pragma once

#include "packed/values.h"

/* Writes numbers from -127 to 127, and returns their scale. That is NaN for a run that is not finite. */
AS_INLINE float round_run(as_bytes *to, const float *from) {
    typedef int8_t narrow __attribute__((vector_size(AS_LANES), may_alias));
    as_vec largest = {0};
    AS_UNROLL for (int i = 0; i < AS_RUN; i += AS_LANES) largest = as_maximum(largest, as_abs(as_load(from + i)));
    float size = as_max_lanes(largest), factor = size < 0x1p-100f ? 0 : 127 / size;
    /* Adding 1.5 * 2^23 rounds a number, and leaves it in a float's lowest bits. */
    AS_UNROLL for (int i = 0; i < RUN_VECTORS; i++)
        ((narrow *)to)[i] = __builtin_convertvector((as_ivec)(as_load(from + i * AS_LANES) * factor + 0x1.8p23f), narrow);
    return size * (1.0f / 127) + size * 0;
}

/* A lane of these stands for a quad: four neighbours in a run. */
typedef int32_t quad_ints __attribute__((vector_size(32)));
typedef float quad_floats __attribute__((vector_size(32)));

#define EACH_QUAD(x, step, flip) \
    (quad_floats){(x)[step * (0 ^ flip)], (x)[step * (1 ^ flip)], (x)[step * (2 ^ flip)], (x)[step * (3 ^ flip)], \
                  (x)[step * (4 ^ flip)], (x)[step * (5 ^ flip)], (x)[step * (6 ^ flip)], (x)[step * (7 ^ flip)]}

/* Each quad gets the figure of the one whose number differs in this bit, 1 or 2. */
AS_INLINE quad_floats other_quads(quad_floats x, int bit) { return bit == 1 ? EACH_QUAD(x, 1, 2) : EACH_QUAD(x, 1, 4); }

/* The greater of `size` and the magnitude of x. Compared by their bits, a NaN is the greatest of all. */
AS_INLINE quad_floats covering(quad_floats size, quad_floats x) {
    quad_ints magnitude = (quad_ints)x & 0x7fffffff, is_greater = magnitude > (quad_ints)size;
    return (quad_floats)((magnitude & is_greater) | ((quad_ints)size & ~is_greater));
}

/* As round_run, with a scale for each quad, so that a large value coarsens only three others.

   With `limits_pairs`, each half of a quad adds up to 128 at most: x86 would saturate on more, times a code of 255.
   Quads that are `apart` apart share a scale: that is 2 or 4, or 8 for none. */
AS_INLINE quad_floats round_quads(as_bytes *to, const float *from, int limits_pairs, int apart) {
    quad_floats x[4], size = {0};
    AS_UNROLL for (int i = 0; i < 4; i++) size = covering(size, x[i] = EACH_QUAD(from + i, 4, 0));
    if (limits_pairs) size = covering(covering(size, x[0] + x[1]), x[2] + x[3]);
    AS_UNROLL for (int bit = apart / 2; bit < 3; bit++) size = covering(size, other_quads(size, bit));
    size = covering(size, (quad_floats){0} + 0x1p-100f);
    as_words codes = {0};
    AS_UNROLL for (int i = 0; i < 4; i++) codes |= ((as_words)(x[i] * (127 / size) + 0x1.8p23f) & 255) << 8 * i;
    *to = (as_bytes)codes;
    return size * (1.0f / 127) + size * 0;
}
