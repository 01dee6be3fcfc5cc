/* The matmul in 8-bit integers.

   The depth is cut into chunks of AS_ROTATED values. Each chunk of both operands is multiplied by one Hadamard matrix,
   which leaves their product as it was and spreads a large value over the whole chunk. Then each slice of a row is
   rounded to -127..127 with one scale. The sums within a slice are exact. Plain AVX2 rounds by the rules of
   short_sums.h instead.

   A 32-bit lane holds four such values where the CPU has a dot product of bytes, and else two. The library has the
   blocking (gemm_int8.c). The loops that depend on the instruction are compiled from the templates in this folder. */
#pragma once

#include "matmul/microkernel.h"

enum { AS_ROTATED = 64, AS_INT8_SLICE = 1536 };

/* A slice of AS_MR rows of a: `lanes` is [chunk][row][lane]. Each sum starts at its row's offset. */
typedef struct {
    _Alignas(AS_LINE) float scales[AS_MR];
    int32_t offsets[AS_MR];
    _Alignas(AS_LINE) int32_t lanes[];
} as_token_panel;

/* A slice of AS_NR columns of b. */
typedef struct {
    as_vec scales[AS_NR_VECTORS];
    as_ivec lanes[AS_INT8_SLICE / 2][AS_NR_VECTORS];
} as_weight_panel;

/* `token_lanes` is what one chunk of one row takes. */
AS_INLINE int64_t as_token_panel_bytes(int64_t chunks, int64_t token_lanes) {
    return (int64_t)sizeof(as_token_panel) + as_round_up(AS_MR * chunks * token_lanes * 4, AS_LINE);
}

/* An as_quantizer rotates and rounds `rows` dense rows of AS_F32 or AS_BF16, of at most AS_INT8_SLICE values. A row
   that is not finite gets a NaN for its scale. Tokens have `offsets`, and weights have none. */
typedef struct as_quantizing {
    const void *from;
    int64_t dtype, stride, rows, chunks;
    int32_t *lanes;
    int64_t row_step, chunk_step;
    float *scales;
    int32_t *offsets;
} as_quantizing;

/* An as_integer_multiplier stores or adds the product of `rows` rows, in consecutive panels, and the weights. Its sums
   have room for whole panels. It calls as_prefetch_some, or trickles as much, once for each chunk
   of each panel of rows. */
typedef struct as_integer_factors {
    const char *tokens;
    const as_weight_panel *weights;
    int64_t rows, chunks;
    as_lookahead *ahead;
} as_integer_factors;
