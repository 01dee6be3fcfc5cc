/* The microkernel for an A that is not packed. */
#include "matmul/accumulators.h"

enum { UNROLL = AS_LANES == 16 ? 4 : AS_PREFETCH_DEPTH, HALF_MR = AS_MR / 2, NEAR_FLOATS = 32 };

typedef float loose_float __attribute__((aligned(2), may_alias)); /* a pair has only a bfloat16's alignment */

/* Two addresses and a distance in bytes reach six rows. */
typedef struct {
    uintptr_t upper, lower, step;
} a_rows;

AS_INLINE const loose_float *row_of(a_rows rows, int i) {
    return (const loose_float *)((i < HALF_MR ? rows.upper : rows.lower) + i % HALF_MR * rows.step);
}

AS_INLINE a_rows moved(a_rows rows, uintptr_t bytes) {
    rows.upper += bytes, rows.lower += bytes;
    AS_FORGET(rows.upper);
    AS_FORGET(rows.lower);
    return rows;
}

AS_INLINE void add_products(as_accumulators tile, a_rows rows, const float *panel, int at, as_tile_shape shape) {
    as_vec columns[AS_NR_VECTORS];
    AS_UNROLL for (int j = 0; j < shape.vectors; j++) columns[j] = as_load(panel + at * AS_NR + j * AS_LANES);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) {
        AS_FORGET(rows.step);
        as_add_products(tile[i], row_of(rows, i)[at], columns, shape);
    }
}

/* The next AS_MR rows are prefetched to L2 only: rows a power of two apart share an L1 set, which has no room for both
   lots. Only with the widest vectors are there issue slots for prefetching the current rows too. */
AS_INLINE void fetch_rows(a_rows rows, as_tile_shape shape) {
    AS_FORGET(rows.step);
    a_rows below = moved(rows, AS_MR * rows.step), further = moved(rows, 4 * NEAR_FLOATS);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) {
        __builtin_prefetch(row_of(below, i), 0, 2);
        if (AS_LANES == 16) __builtin_prefetch(row_of(further, i));
    }
}

AS_INLINE void microkernel(float *sums, int64_t row_step, int add, a_rows rows, const float *panel, int64_t depth,
                             as_lookahead *ahead, as_tile_shape shape) {
    as_accumulators tile;
    as_start_tile(tile, sums, row_step, shape);
    for (; depth >= AS_PREFETCH_DEPTH; depth -= AS_PREFETCH_DEPTH) {
        as_prefetch_some(ahead);
        fetch_rows(rows, shape);
        for (int done = 0; done < AS_PREFETCH_DEPTH; done += UNROLL, panel += UNROLL * AS_NR) {
            AS_UNROLL for (int k = 0; k < UNROLL; k++) add_products(tile, rows, panel, k, shape);
            rows = moved(rows, 4 * UNROLL);
        }
    }
    for (; depth > 0; depth--, rows = moved(rows, 4), panel += AS_NR) add_products(tile, rows, panel, 0, shape);
    as_store_tile(sums, row_step, add, tile, shape);
}

AS_INLINE void multiply_rows(float *sums, int64_t row_step, int add, as_factors factors, uintptr_t step,
                              as_lookahead *ahead, int vectors, int paired) {
    a_rows rows = {(uintptr_t)factors.rows, (uintptr_t)factors.rows + HALF_MR * step, step};
    int64_t left = factors.count;
    for (; left >= AS_MR; left -= AS_MR, sums += AS_MR * row_step, rows = moved(rows, AS_MR * step))
        microkernel(sums, row_step, add, rows, factors.panel, factors.depth, ahead,
                      (as_tile_shape){AS_MR, vectors, paired});
    for (; left > 0; left -= 2, sums += 2 * row_step, rows = moved(rows, 2 * step)) {
        if (left == 1) rows.step = 0; /* a last single row is taken twice */
        microkernel(sums, row_step, add, rows, factors.panel, factors.depth, ahead,
                      (as_tile_shape){2, vectors, paired});
    }
}

AS_INLINE void multiply_vectors(float *sums, int64_t row_step, int add, as_factors factors, uintptr_t step,
                                as_lookahead *ahead, int64_t vectors, int paired) {
    enum { MOST = AS_NR_VECTORS };
    if (vectors >= MOST) multiply_rows(sums, row_step, add, factors, step, ahead, MOST, paired);
    else if (MOST > 3 && vectors == 3) multiply_rows(sums, row_step, add, factors, step, ahead, 3, paired);
    else if (MOST > 2 && vectors == 2) multiply_rows(sums, row_step, add, factors, step, ahead, 2, paired);
    else multiply_rows(sums, row_step, add, factors, step, ahead, 1, paired);
}

void as_multiply_unpacked(float *sums, int64_t row_step, int add, const as_factors *factors, int64_t step, int64_t cols,
                          as_lookahead *ahead) {
    int64_t vectors = as_ceil_div(cols, AS_LANES);
    if (AS_PAIRS && factors->paired) multiply_vectors(sums, row_step, add, *factors, 4 * step, ahead, vectors, 1);
    else multiply_vectors(sums, row_step, add, *factors, 4 * step, ahead, vectors, 0);
}
