/* The template of an as_integer_multiplier for Arm's i8mm. It reads the panels of AS_DOT_DOTPROD, and gives its bits.

   One instruction multiplies two tokens by two columns, over two lanes of the depth. So four lanes of an operand hold
   two lanes of each of two rows, and four sums are a 2 x 2 block. For the tests, the same is spelt for each four lanes
   of any vector on other CPUs, and with AS_PORTABLE_DOT. */
#include "int8/tile.h"

enum { MOST_LANES = AS_INT8_SLICE / LANE_VALUES };

#define FIRST_TOKEN(i) (i / 4 * 4 + i % 4 / 2 * 2)
#define SECOND_TOKEN(i) (FIRST_TOKEN(i) + 1)
#define FIRST_COLUMN(i) (i / 4 * 4 + i % 2 * 2)
#define SECOND_COLUMN(i) (FIRST_COLUMN(i) + 1)

/* Sum 2 * i + j gains the product of token i and column j. */
AS_INLINE as_ivec add_block(as_ivec sums, as_ivec tokens, as_ivec columns) {
#if defined(__aarch64__) && AS_LANES == 4 && !defined(AS_PORTABLE_DOT)
    __asm__ volatile(".arch armv8.2-a+i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(tokens), "w"(columns));
    return sums;
#else
    sums = add_dot(sums, AS_SHUFFLE(columns, columns, FIRST_COLUMN), AS_SHUFFLE(tokens, tokens, FIRST_TOKEN));
    return add_dot(sums, AS_SHUFFLE(columns, columns, SECOND_COLUMN), AS_SHUFFLE(tokens, tokens, SECOND_TOKEN));
#endif
}

/* Afterwards an even row of `to` has the first two of each four columns, and the odd row after it the other two. */
static void pair_columns(as_ivec to[][AS_NR_VECTORS], const as_weight_panel *weights, int64_t lanes) {
    for (int64_t k = 0; k < lanes; k += 2)
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) {
            as_ivec first = weights->lanes[k][j], second = weights->lanes[k + 1][j];
            to[k][j] = AS_SHUFFLE(first, second, AS_ZIP_LOW), to[k + 1][j] = AS_SHUFFLE(first, second, AS_ZIP_HIGH);
        }
}

/* Two lanes of a token, and the same two of the next. */
AS_INLINE as_ivec two_tokens(const int32_t *first) {
    typedef int64_t two_lanes __attribute__((may_alias));
    two_lanes both __attribute__((vector_size(4 * AS_LANES)));
    AS_UNROLL for (int i = 0; i < AS_LANES / 2; i++) both[i] = *(const two_lanes *)(first + i % 2 * CHUNK_LANES);
    return (as_ivec)both;
}

/* Rows i and i + 1 of the tile hold the blocks of tokens i and i + 1, in the order of `pair_columns`. */
AS_INLINE void add_products(accumulators tile, const int32_t *tokens, const as_ivec *columns, int rows) {
    as_ivec pairs[AS_MR / 2];
    AS_UNROLL for (int i = 0; i < rows; i += 2) pairs[i / 2] = two_tokens(tokens + i * CHUNK_LANES);
    AS_UNROLL for (int half = 0; half < 2; half++)
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) {
            as_ivec two_columns = columns[half * AS_NR_VECTORS + j];
            AS_UNROLL for (int i = 0; i < rows; i += 2)
                tile[i + half][j] = add_block(tile[i + half][j], pairs[i / 2], two_columns);
        }
}

AS_INLINE void blocks_to_rows(accumulators tile, int rows) {
    AS_UNROLL for (int i = 0; i < rows; i += 2)
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) {
            as_ivec left = tile[i][j], right = tile[i + 1][j];
            tile[i][j] = AS_SHUFFLE(left, right, AS_PAIRS_LOW), tile[i + 1][j] = AS_SHUFFLE(left, right, AS_PAIRS_HIGH);
        }
}

AS_INLINE void microkernel(float *sums, int64_t row_step, int add, const as_token_panel *tokens,
                           const as_ivec *columns, const as_integer_factors *factors, int rows) {
    accumulators tile;
    start_tile(tile, sums, row_step, tokens, rows);
    const int32_t *a = tokens->lanes;
    for (int64_t chunks = factors->chunks; chunks > 0; chunks--, a += AS_MR * CHUNK_LANES) {
        as_prefetch_some(factors->ahead);
        AS_UNROLL for (int i = 0; i < AS_MR * CHUNK_LANES; i += LINE_LANES) fetch_tokens(a + i);
        _Pragma("GCC unroll 1") for (int k = 0; k < CHUNK_LANES; k += 2, columns += 2 * AS_NR_VECTORS)
            add_products(tile, a + k, columns, rows);
    }
    blocks_to_rows(tile, rows);
    store_tile(sums, row_step, add, tile, tokens, factors->weights, rows);
}

/* The columns are paired once for all the rows. */
void AS_NAME(float *sums, int64_t row_step, int add, const as_integer_factors *factors) {
    as_ivec columns[MOST_LANES][AS_NR_VECTORS];
    pair_columns(columns, factors->weights, factors->chunks * CHUNK_LANES);
    const char *tokens = factors->tokens;
    int64_t left = factors->rows;
    for (; left > 2 * AS_MR / 3; left -= AS_MR, sums += AS_MR * row_step) {
        microkernel(sums, row_step, add, (const as_token_panel *)tokens, (const as_ivec *)columns, factors, AS_MR);
        tokens += as_token_panel_bytes(factors->chunks, CHUNK_LANES);
    }
    if (left > 0)
        microkernel(sums, row_step, add, (const as_token_panel *)tokens, (const as_ivec *)columns, factors, 2 * AS_MR / 3);
}
