/* The template of an as_integer_multiplier: a lane of each token is broadcast, and meets a lane of each column. */
#include "int8/tile.h"

#if AS_DOT == AS_DOT_SHORT_SUMS
#include "int8/short_sums_tile.h"
#else
enum { TOKEN_LANES = CHUNK_LANES, UNROLL = 8 };

AS_INLINE void add_products(accumulators tile, const int32_t *tokens, const as_ivec *weights, int rows) {
    as_ivec columns[AS_NR_VECTORS];
    AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) columns[j] = weights[j];
    AS_UNROLL for (int i = 0; i < rows; i++) {
        as_ivec lane = (as_ivec){0} + tokens[i * CHUNK_LANES];
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) tile[i][j] = add_dot(tile[i][j], columns[j], lane);
    }
}

AS_INLINE void add_chunk(accumulators tile, const int32_t *tokens, const as_ivec *weights, int rows) {
    for (int done = 0; done < CHUNK_LANES; done += UNROLL, tokens += UNROLL, weights += UNROLL * AS_NR_VECTORS) {
        AS_UNROLL for (int k = 0; k < UNROLL; k++) add_products(tile, tokens + k, weights + k * AS_NR_VECTORS, rows);
    }
}
#endif

/* With AVX-512 the weights stream in from the second-level cache, and a burst of prefetches would hold them up. */
AS_INLINE void fetch_and_add_chunk(accumulators tile, const int32_t *tokens, const as_ivec *weights, int rows,
                                   as_lookahead *ahead) {
#if AS_LANES == 16 && AS_DOT != AS_DOT_SHORT_SUMS
    as_trickle trickle = as_start_trickle(ahead, CHUNK_LANES);
    _Pragma("GCC unroll 1") for (int k = 0; k < CHUNK_LANES; k++) {
        as_drip(&trickle);
        fetch_tokens(tokens + k * AS_MR);
        add_products(tile, tokens + k, weights + k * AS_NR_VECTORS, rows);
    }
    as_end_trickle(ahead, &trickle);
#else
    as_prefetch_some(ahead);
    AS_UNROLL for (int i = 0; i < AS_MR * TOKEN_LANES; i += LINE_LANES) fetch_tokens(tokens + i);
    add_chunk(tile, tokens, weights, rows);
#endif
}

AS_INLINE void microkernel(float *sums, int64_t row_step, int add, const as_token_panel *tokens,
                           const as_weight_panel *weights, int64_t chunks, as_lookahead *ahead, int rows) {
    accumulators tile;
    start_tile(tile, sums, row_step, tokens, rows);
    const int32_t *a = tokens->lanes;
    const as_ivec *b = (const as_ivec *)weights->lanes;
    /* If gcc knows that this loop is entered, it may keep the tile on the stack. test_registers.py checks for that. */
    for (; chunks > 0; chunks--, a += AS_MR * TOKEN_LANES, b += CHUNK_LANES * AS_NR_VECTORS)
        fetch_and_add_chunk(tile, a, b, rows, ahead);
    store_tile(sums, row_step, add, tile, tokens, weights, rows);
}

void AS_NAME(float *sums, int64_t row_step, int add, const as_integer_factors *factors) {
    const char *tokens = factors->tokens;
    int64_t left = factors->rows, chunks = factors->chunks;
    for (; left > 2 * AS_MR / 3; left -= AS_MR, sums += AS_MR * row_step) {
        microkernel(sums, row_step, add, (const as_token_panel *)tokens, factors->weights, chunks, factors->ahead, AS_MR);
        tokens += as_token_panel_bytes(chunks, TOKEN_LANES);
    }
    if (left > 0)
        microkernel(sums, row_step, add, (const as_token_panel *)tokens, factors->weights, chunks, factors->ahead,
                    2 * AS_MR / 3);
}
