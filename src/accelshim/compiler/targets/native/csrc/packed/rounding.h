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
