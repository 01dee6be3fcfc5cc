/* The microkernel for packed A panels, and the packing. */
#include "matmul/accumulators.h"

enum { A_LOOKAHEAD_BYTES = 1536, UNROLL = AS_LANES == 16 ? 2 : AS_LANES };

AS_INLINE void add_products(as_accumulators tile, const float *a_panel, const float *panel, as_tile_shape shape) {
    as_vec columns[AS_NR_VECTORS];
    AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) columns[j] = as_load(panel + j * AS_LANES);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) as_add_products(tile[i], a_panel[i * AS_LANES], columns, shape);
}

AS_INLINE void microkernel(float *sums, int64_t row_step, int add, const float *a_panel, int rows, const float *panel,
                             int64_t depth, as_lookahead *ahead, int paired) {
    as_tile_shape shape = {rows, AS_NR_VECTORS, paired};
    as_accumulators tile;
    as_start_tile(tile, sums, row_step, shape);
    for (; depth >= AS_LANES; depth -= AS_LANES, a_panel += AS_CHUNK - AS_LANES) {
        if ((depth & (AS_PREFETCH_DEPTH - 1)) < AS_LANES) as_prefetch_some(ahead);
        AS_UNROLL for (int i = 0; i < AS_CHUNK * 4; i += AS_LINE)
            __builtin_prefetch((const void *)((uintptr_t)a_panel + A_LOOKAHEAD_BYTES + i));
        for (int first = 0; first < AS_LANES; first += UNROLL, a_panel += UNROLL, panel += UNROLL * AS_NR) {
            AS_UNROLL for (int k = 0; k < UNROLL; k++) add_products(tile, a_panel + k, panel + k * AS_NR, shape);
        }
    }
    for (; depth > 0; depth--, a_panel++, panel += AS_NR) add_products(tile, a_panel, panel, shape);
    as_store_tile(sums, row_step, add, tile, shape);
}

void as_multiply(float *sums, int64_t row_step, int add, const as_factors *factors, as_lookahead *ahead) {
    const float *a_panels = factors->rows, *panel = factors->panel;
    int64_t rows = factors->count, depth = factors->depth, a_floats = AS_MR * as_round_up(depth, AS_LANES);
    for (; AS_PAIRS && factors->paired && rows > 0; rows -= AS_MR, sums += AS_MR * row_step, a_panels += a_floats)
        microkernel(sums, row_step, add, a_panels, AS_MR, panel, depth, ahead, 1);
    for (; rows > 2 * AS_MR / 3; rows -= AS_MR, sums += AS_MR * row_step, a_panels += a_floats)
        microkernel(sums, row_step, add, a_panels, AS_MR, panel, depth, ahead, 0);
    if (rows > AS_MR / 3) microkernel(sums, row_step, add, a_panels, 2 * AS_MR / 3, panel, depth, ahead, 0);
    else if (rows > 0) microkernel(sums, row_step, add, a_panels, AS_MR / 3, panel, depth, ahead, 0);
}

void as_pack_a(float *a_panels, const as_view *from, int64_t rows, int64_t depth) {
    enum { ROWS = 48, COLS = 64 }; /* whole A panels and whole vectors */
    int64_t padded = as_round_up(depth, AS_LANES);
    for (int64_t row = rows; row % AS_MR; row++)
        as_zero_block(a_panels + as_a_row(row, padded), AS_CHUNK, padded / AS_LANES, AS_LANES);
    if (from->col_stride == 1) {
        for (int64_t row = 0; row < rows; row += AS_MR) {
            as_view a_panel = as_view_from(*from, row, 0);
            as_read_spread(a_panels + row * padded, AS_LANES, AS_CHUNK, &a_panel, as_min(AS_MR, rows - row), depth);
        }
        return;
    }
    _Alignas(64) float staged[ROWS * COLS];
    for (int64_t col = 0; col < depth; col += COLS)
        for (int64_t row = 0; row < rows; row += ROWS) {
            int64_t height = as_min(ROWS, rows - row), width = as_min(COLS, depth - col);
            as_view part = as_view_from(*from, row, col);
            as_read_block(staged, COLS, &part, height, width);
            for (int64_t i = 0; i < height; i += AS_MR)
                as_read_spread(a_panels + (row + i) * padded + col * AS_MR, AS_LANES, AS_CHUNK,
                               &(as_view){staged + i * COLS, AS_F32, COLS, 1}, as_min(AS_MR, height - i),
                               as_round_up(width, AS_LANES));
        }
}

void as_pack_b(float *panel, const as_view *from, int64_t depth, int64_t cols) {
    int64_t filled = as_round_up(cols, AS_LANES);
    as_read_block(panel, AS_NR, from, depth, cols);
    if (filled < AS_NR) as_zero_block(panel + filled, AS_NR, depth, AS_NR - filled);
}
