/* The AS_MR x AS_NR tile of sums that both microkernels keep in registers. */
#pragma once

#include "matmul/microkernel.h"

/* What is fixed when a loop is compiled. */
typedef struct {
    int rows, vectors, paired;
} as_tile_shape;

typedef as_vec as_accumulators[AS_MR][AS_NR_VECTORS];

/* Keeps the compiler from working out every address ahead of the loop, for which there are no registers. */
#define AS_FORGET(value) __asm__ volatile("" : "+r"(value))

AS_INLINE void as_start_tile(as_accumulators tile, const float *sums, int64_t row_step, as_tile_shape shape) {
    AS_UNROLL for (int i = 0; i < shape.rows; i++, sums += row_step) {
        AS_FORGET(sums);
        AS_UNROLL for (int j = 0; j < shape.vectors; j++) tile[i][j] = (as_vec){0};
        AS_UNROLL for (int j = 0; j < shape.vectors * AS_LANES; j += AS_LINE / 4) __builtin_prefetch(sums + j, 1);
    }
}

AS_INLINE void as_add_products(as_vec *row, float factor, const as_vec *columns, as_tile_shape shape) {
    as_vec factors = as_splat(factor);
    AS_UNROLL for (int j = 0; j < shape.vectors; j++)
        row[j] = as_multiply_add(row[j], factors, columns[j], shape.paired);
}

AS_INLINE void as_store_tile(float *sums, int64_t row_step, int add, as_accumulators tile, as_tile_shape shape) {
    AS_UNROLL for (int i = 0; i < shape.rows; i++, sums += row_step) {
        AS_FORGET(sums);
        if (add) {
            AS_UNROLL for (int j = 0; j < shape.vectors; j++) tile[i][j] += ((as_vec *)sums)[j];
        }
        AS_UNROLL for (int j = 0; j < shape.vectors; j++) ((as_vec *)sums)[j] = tile[i][j];
    }
}
