/* The inner product loop for rows that are read where they lie. */
#include "tile.h"

enum { UNROLL = AS_LANES == 16 ? 4 : AS_FETCH_DEPTH, HALF_BAND = AS_BAND / 2, NEAR_FLOATS = 32 };

typedef float loose_float __attribute__((aligned(2), may_alias)); /* a pair has only a bfloat16's alignment */

/* Two addresses and a distance in bytes reach six rows. */
typedef struct {
    uintptr_t upper, lower, step;
} band;

AS_INLINE const loose_float *row_of(band rows, int i) {
    return (const loose_float *)((i < HALF_BAND ? rows.upper : rows.lower) + i % HALF_BAND * rows.step);
}

AS_INLINE band moved(band rows, uintptr_t bytes) {
    rows.upper += bytes, rows.lower += bytes;
    AS_FORGET(rows.upper);
    AS_FORGET(rows.lower);
    return rows;
}

AS_INLINE void add_products(as_tile tile, band rows, const float *panel, int at, as_tile_shape shape) {
    as_vec columns[AS_PANEL_VECTORS];
    AS_UNROLL for (int j = 0; j < shape.vectors; j++) columns[j] = as_load(panel + at * AS_PANEL + j * AS_LANES);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) {
        AS_FORGET(rows.step);
        as_add_products(tile[i], row_of(rows, i)[at], columns, shape);
    }
}

/* The next band comes no nearer than the second-level cache: rows a power of two apart share a set of the first, which
   has no room for two bands. Only the widest vectors leave issue slots for fetching this band too. */
AS_INLINE void fetch_rows(band rows, as_tile_shape shape) {
    AS_FORGET(rows.step);
    band below = moved(rows, AS_BAND * rows.step), further = moved(rows, 4 * NEAR_FLOATS);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) {
        __builtin_prefetch(row_of(below, i), 0, 2);
        if (AS_LANES == 16) __builtin_prefetch(row_of(further, i));
    }
}

AS_INLINE void multiply_band(float *sums, int64_t row_step, int add, band rows, const float *panel, int64_t depth,
                             as_lookahead *ahead, as_tile_shape shape) {
    as_tile tile;
    as_start_tile(tile, sums, row_step, shape);
    for (; depth >= AS_FETCH_DEPTH; depth -= AS_FETCH_DEPTH) {
        as_fetch_some(ahead);
        fetch_rows(rows, shape);
        for (int done = 0; done < AS_FETCH_DEPTH; done += UNROLL, panel += UNROLL * AS_PANEL) {
            AS_UNROLL for (int k = 0; k < UNROLL; k++) add_products(tile, rows, panel, k, shape);
            rows = moved(rows, 4 * UNROLL);
        }
    }
    for (; depth > 0; depth--, rows = moved(rows, 4), panel += AS_PANEL) add_products(tile, rows, panel, 0, shape);
    as_store_tile(sums, row_step, add, tile, shape);
}

AS_INLINE void multiply_bands(float *sums, int64_t row_step, int add, as_factors factors, uintptr_t step,
                              as_lookahead *ahead, int vectors, int paired) {
    band rows = {(uintptr_t)factors.rows, (uintptr_t)factors.rows + HALF_BAND * step, step};
    int64_t left = factors.count;
    for (; left >= AS_BAND; left -= AS_BAND, sums += AS_BAND * row_step, rows = moved(rows, AS_BAND * step))
        multiply_band(sums, row_step, add, rows, factors.panel, factors.depth, ahead,
                      (as_tile_shape){AS_BAND, vectors, paired});
    for (; left > 0; left -= 2, sums += 2 * row_step, rows = moved(rows, 2 * step)) {
        if (left == 1) rows.step = 0; /* a last single row is taken twice */
        multiply_band(sums, row_step, add, rows, factors.panel, factors.depth, ahead,
                      (as_tile_shape){2, vectors, paired});
    }
}

AS_INLINE void multiply_vectors(float *sums, int64_t row_step, int add, as_factors factors, uintptr_t step,
                                as_lookahead *ahead, int64_t vectors, int paired) {
    enum { MOST = AS_PANEL_VECTORS };
    if (vectors >= MOST) multiply_bands(sums, row_step, add, factors, step, ahead, MOST, paired);
    else if (MOST > 3 && vectors == 3) multiply_bands(sums, row_step, add, factors, step, ahead, 3, paired);
    else if (MOST > 2 && vectors == 2) multiply_bands(sums, row_step, add, factors, step, ahead, 2, paired);
    else multiply_bands(sums, row_step, add, factors, step, ahead, 1, paired);
}

void as_multiply_in_place(float *sums, int64_t row_step, int add, const as_factors *factors, int64_t step, int64_t cols,
                          as_lookahead *ahead) {
    int64_t vectors = as_ceil_div(cols, AS_LANES);
    if (AS_PAIRS && factors->paired) multiply_vectors(sums, row_step, add, *factors, 4 * step, ahead, vectors, 1);
    else multiply_vectors(sums, row_step, add, *factors, 4 * step, ahead, vectors, 0);
}
