/* The inner product loop for packed bands, and the packing. */
#include "tile.h"

enum { BAND_LOOKAHEAD_BYTES = 1536, UNROLL = AS_LANES == 16 ? 2 : AS_LANES };

AS_INLINE void add_products(as_tile tile, const float *band, const float *panel, as_tile_shape shape) {
    as_vec columns[AS_PANEL_VECTORS];
    AS_UNROLL for (int j = 0; j < AS_PANEL_VECTORS; j++) columns[j] = as_load(panel + j * AS_LANES);
    AS_UNROLL for (int i = 0; i < shape.rows; i++) as_add_products(tile[i], band[i * AS_LANES], columns, shape);
}

AS_INLINE void multiply_band(float *sums, int64_t row_step, int add, const float *band, int rows, const float *panel,
                             int64_t depth, as_lookahead *ahead, int paired) {
    as_tile_shape shape = {rows, AS_PANEL_VECTORS, paired};
    as_tile tile;
    as_start_tile(tile, sums, row_step, shape);
    for (; depth >= AS_LANES; depth -= AS_LANES, band += AS_CHUNK - AS_LANES) {
        if ((depth & (AS_FETCH_DEPTH - 1)) < AS_LANES) as_fetch_some(ahead);
        AS_UNROLL for (int i = 0; i < AS_CHUNK * 4; i += AS_LINE)
            __builtin_prefetch((const void *)((uintptr_t)band + BAND_LOOKAHEAD_BYTES + i));
        for (int first = 0; first < AS_LANES; first += UNROLL, band += UNROLL, panel += UNROLL * AS_PANEL) {
            AS_UNROLL for (int k = 0; k < UNROLL; k++) add_products(tile, band + k, panel + k * AS_PANEL, shape);
        }
    }
    for (; depth > 0; depth--, band++, panel += AS_PANEL) add_products(tile, band, panel, shape);
    as_store_tile(sums, row_step, add, tile, shape);
}

void as_multiply(float *sums, int64_t row_step, int add, const as_factors *factors, as_lookahead *ahead) {
    const float *bands = factors->rows, *panel = factors->panel;
    int64_t rows = factors->count, depth = factors->depth, band_floats = AS_BAND * as_round_up(depth, AS_LANES);
    for (; AS_PAIRS && factors->paired && rows > 0; rows -= AS_BAND, sums += AS_BAND * row_step, bands += band_floats)
        multiply_band(sums, row_step, add, bands, AS_BAND, panel, depth, ahead, 1);
    for (; rows > 2 * AS_BAND / 3; rows -= AS_BAND, sums += AS_BAND * row_step, bands += band_floats)
        multiply_band(sums, row_step, add, bands, AS_BAND, panel, depth, ahead, 0);
    if (rows > AS_BAND / 3) multiply_band(sums, row_step, add, bands, 2 * AS_BAND / 3, panel, depth, ahead, 0);
    else if (rows > 0) multiply_band(sums, row_step, add, bands, AS_BAND / 3, panel, depth, ahead, 0);
}

void as_pack_bands(float *bands, const as_view *from, int64_t rows, int64_t depth) {
    enum { ROWS = 48, COLS = 64 }; /* whole bands and whole vectors */
    int64_t padded = as_round_up(depth, AS_LANES);
    for (int64_t row = rows; row % AS_BAND; row++)
        as_zero_block(bands + as_band_row(row, padded), AS_CHUNK, padded / AS_LANES, AS_LANES);
    if (from->col_stride == 1) {
        for (int64_t row = 0; row < rows; row += AS_BAND) {
            as_view band = as_view_from(*from, row, 0);
            as_read_spread(bands + row * padded, AS_LANES, AS_CHUNK, &band, as_min(AS_BAND, rows - row), depth);
        }
        return;
    }
    _Alignas(64) float staged[ROWS * COLS];
    for (int64_t col = 0; col < depth; col += COLS)
        for (int64_t row = 0; row < rows; row += ROWS) {
            int64_t height = as_min(ROWS, rows - row), width = as_min(COLS, depth - col);
            as_view part = as_view_from(*from, row, col);
            as_read_block(staged, COLS, &part, height, width);
            for (int64_t i = 0; i < height; i += AS_BAND)
                as_read_spread(bands + (row + i) * padded + col * AS_BAND, AS_LANES, AS_CHUNK,
                               &(as_view){staged + i * COLS, AS_F32, COLS, 1}, as_min(AS_BAND, height - i),
                               as_round_up(width, AS_LANES));
        }
}

void as_pack_panel(float *panel, const as_view *from, int64_t depth, int64_t cols) {
    int64_t filled = as_round_up(cols, AS_LANES);
    as_read_block(panel, AS_PANEL, from, depth, cols);
    if (filled < AS_PANEL) as_zero_block(panel + filled, AS_PANEL, depth, AS_PANEL - filled);
}
