/* The AS_MR x AS_NR tile of integer sums that the templates of an as_integer_multiplier keep in registers. */
#pragma once

#include "int8/dot.h"
#include "matmul/accumulators.h"

enum { LOOKAHEAD_BYTES = 1536, LINE_LANES = AS_LINE / 4 };

typedef as_ivec accumulators[AS_MR][AS_NR_VECTORS];

AS_INLINE void fetch_tokens(const int32_t *tokens) {
    __builtin_prefetch((const void *)((uintptr_t)tokens + LOOKAHEAD_BYTES));
}

AS_INLINE void start_tile(accumulators tile, float *sums, int64_t row_step, const as_token_panel *tokens, int rows) {
    AS_UNROLL for (int i = 0; i < rows; i++, sums += row_step) {
        AS_FORGET(sums);
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++)
            tile[i][j] = (as_ivec){0} + (IS_BIASED && !HAS_SHORT_SUMS ? tokens->offsets[i] : 0);
        AS_UNROLL for (int j = 0; j < AS_NR; j += LINE_LANES) __builtin_prefetch(sums + j, 1);
    }
}

/* Applies both operands' scales, and stores or adds the result. */
AS_INLINE void store_tile(float *sums, int64_t row_step, int add, accumulators tile, const as_token_panel *tokens,
                          const as_weight_panel *weights, int rows) {
    AS_UNROLL for (int i = 0; i < rows; i++, sums += row_step) {
        __asm__ volatile("" : "+r"(sums) : : "memory"); /* or all rows' loads are gathered here, and sums spill */
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) {
            as_vec product = __builtin_convertvector(tile[i][j], as_vec) * weights->scales[j], *sum = (as_vec *)sums + j;
            *sum = add ? product * tokens->scales[i] + *sum : product * tokens->scales[i];
        }
    }
}
