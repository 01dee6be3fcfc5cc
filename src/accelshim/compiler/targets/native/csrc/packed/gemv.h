/* What the templates of an as_packed_dot for a row or a few share. AS_ROWS, a parameter of each, is 1, 2 or AS_DOT_ROWS. */
#pragma once

#include "packed/values.h"

/* A tile of sums has ROWS rows of a, and COLS packed rows. */
enum { ROWS = AS_ROWS, COLS = ROWS == 1 ? 4 : 2, FETCH_AHEAD_BYTES = 1024 };

typedef struct {
    const uint8_t *blocks[COLS];
    int64_t numbers[COLS]; /* of their first values */
} tile_rows;

/* Without this, compilers put off the sums of an unrolled block, and keep their terms on the stack. */
#if AS_X86
#define KEEP_IN_ORDER(sum) __asm__ volatile("" : "+v"(sum))
#else
#define KEEP_IN_ORDER(sum) (void)0
#endif

/* The template's own. It leaves each row's sums in the first lanes of its total. `step` counts bytes. */
AS_INLINE void multiply_tile(as_vec totals[ROWS], const as_packed_rows *b, const tile_rows *weights, const char *a,
                             int64_t step);

AS_INLINE void fetch_ahead(const uint8_t *block, int bytes) {
    AS_UNROLL for (int i = 0; i < bytes; i += AS_LINE)
        __builtin_prefetch((const void *)((uintptr_t)block + FETCH_AHEAD_BYTES + i), 0, 3);
}

/* What `sweep` reads before its own fetching has got ahead. It can arrive while a is being prepared. */
AS_INLINE void fetch_start(const as_packed_rows *b) {
    for (int i = 0; i < FETCH_AHEAD_BYTES; i += AS_LINE)
        AS_UNROLL for (int j = 0; j < COLS; j++) {
            const uint8_t *row = block_of(b->data, b->first + j * as_ceil_div(b->count, COLS) * b->stride);
            __builtin_prefetch((const void *)((uintptr_t)row + i), 0, 3);
        }
}

/* The packed rows of a tile are far apart, so that each is followed in memory by the same row of the next tile: a few
   long streams are read faster than one. */
AS_INLINE void sweep(const as_packed_rows *b, const char *a, int64_t step, int64_t rows, float *sums,
                     int64_t row_step) {
    int64_t gap = as_ceil_div(b->count, COLS);
    for (int64_t first = 0; first < gap; first++) {
        int64_t columns[COLS];
        tile_rows weights;
        AS_UNROLL for (int j = 0; j < COLS; j++) {
            columns[j] = as_min(first + j * gap, b->count - 1); /* the last one may be done more than once */
            weights.numbers[j] = b->first + columns[j] * b->stride;
            weights.blocks[j] = block_of(b->data, weights.numbers[j]);
        }
        for (int64_t row = 0; row < rows; row += ROWS) {
            as_vec totals[ROWS];
            multiply_tile(totals, b, &weights, a + row * step, step);
            AS_UNROLL for (int i = 0; i < ROWS; i++)
                AS_UNROLL for (int j = 0; j < COLS; j++) sums[(row + i) * row_step + columns[j]] = totals[i][j];
        }
    }
}
