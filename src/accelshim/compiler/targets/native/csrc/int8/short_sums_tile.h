/* The inner loop of multiply.h for short_sums.h. A tile's 16-bit sums take the registers, so its 32-bit sums are kept in
   memory. */
#pragma once

#include "int8/short_sums.h"

/* One token's values meet a row of the tile. */
AS_INLINE void add_row(as_ivec sums[AS_NR_VECTORS], const as_ivec columns[AS_NR_VECTORS], as_ivec lane) {
#if AS_X86 && AS_NR_VECTORS == 2 /* both multiplications first, which is a little faster */
    as_ivec products;
    __asm__ volatile("vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
                     : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(lane)
                     : "x"(columns[0]), "x"(columns[1]));
#else
    AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) sums[j] = add_dot(sums[j], columns[j], lane);
#endif
}

/* The first set of a chunk. One lane further on, the same offsets find the next. */
AS_INLINE void add_set(accumulators totals, const int32_t *tokens, const as_ivec *weights, int rows) {
    accumulators tile;
    AS_UNROLL for (int k = 0; k < CHUNK_LANES; k += SETS) {
        as_ivec columns[AS_NR_VECTORS];
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) columns[j] = weights[k * AS_NR_VECTORS + j];
        AS_UNROLL for (int i = 0; i < rows; i++) {
            const int32_t *token = tokens + i * TOKEN_LANES;
            AS_UNROLL for (int j = 0; k == 0 && j < AS_NR_VECTORS; j++) tile[i][j] = (as_ivec){0} + token[OFFSETS];
            add_row(tile[i], columns, (as_ivec){0} + token[k]);
        }
    }
    AS_UNROLL for (int i = 0; i < rows; i++) {
        as_ivec multipliers = (as_ivec){0} + tokens[i * TOKEN_LANES + MULTIPLIERS];
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) {
            totals[i][j] += widened(tile[i][j], multipliers);
            __asm__ volatile("" : "+m"(totals[i][j])); /* or some totals are given the registers that the sums need */
        }
    }
}

AS_INLINE void add_chunk(accumulators tile, const int32_t *tokens, const as_ivec *weights, int rows) {
    _Pragma("GCC unroll 1") for (int set = 0; set < SETS; set++)
        add_set(tile, tokens + set, weights + set * AS_NR_VECTORS, rows);
}
