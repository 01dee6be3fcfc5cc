/* Matmul of a few rows, as in a language model's decode step. Reading b is the whole cost, so each thread streams its
   share of b straight into registers, keeps its own copy of a, and waits for nobody. */
#include "matmul.h"

enum { MOST_ROWS = 32, ROW_TILE = 4, SUM_FLOATS = 16384, SWEEP_FLOATS = 4096, SWEEP_DEPTH = 4 };
enum { FETCH_AHEAD_BYTES = 512 };

int as_thin_suits(const as_matmul_args *args) {
    if (args->m == 0 || args->m > MOST_ROWS || args->k == 0) return 0;
    for (const as_product *product = args->products; product < args->products + args->count; product++) {
        if (product->b_group_stride && args->a.group_rows < args->m) return 0;
        if (product->b_k_stride != 1 && product->b_n_stride != 1) return 0;
    }
    return 1;
}

static int64_t row_step(const as_matmul_args *args) { return as_round_up(args->k, 16) + 16; }
static int64_t own_floats(const as_matmul_args *args) {
    return as_round_up(args->m, ROW_TILE) * row_step(args) + SUM_FLOATS;
}

int64_t as_thin_bytes(const as_matmul_args *args, int64_t threads) { return 4 * threads * own_floats(args); }

typedef struct {
    const float *a;
    int64_t a_step, m, k;
} thin_rows;

/* Memory is fastest when read in a few long streams, so the columns of a tile are far apart, and each is followed in
   memory by the same column of the next tile. Their sums are `gap` apart too. */
typedef struct {
    const char *b;
    int64_t b_gap, gap, sum_step; /* b_gap counts bytes */
} dot_tile;

/* `fetch` is where to fetch from in the first column's stream, and moves on by `fetch_step` for each line that is read. */
AS_INLINE void dot(float *sums, const float *a, const thin_rows *x, dot_tile tile, uintptr_t fetch, int64_t fetch_step,
                   int rows, int cols, int64_t dtype) {
    int64_t size = as_size_of(dtype), line_vectors = AS_LINE / (AS_LANES * size), a_step = x->a_step;
    as_vec sum[ROW_TILE][4];
    AS_UNROLL for (int i = 0; i < rows; i++) AS_UNROLL for (int j = 0; j < 4; j++) sum[i][j] = (as_vec){0};
    for (int64_t at = 0, vectors = x->k / AS_LANES; at < vectors; at++, a += AS_LANES, tile.b += AS_LANES * size) {
        if ((at & (line_vectors - 1)) == 0) {
            AS_UNROLL for (int j = 0; j < cols; j++) __builtin_prefetch((const void *)(fetch + j * tile.b_gap), 0, 2);
            fetch += fetch_step;
        }
        as_vec column[4];
        AS_UNROLL for (int j = 0; j < cols; j++) column[j] = as_read(tile.b + j * tile.b_gap, 0, dtype);
        AS_UNROLL for (int i = 0; i < rows; i++) {
            as_vec row = as_load(a + i * a_step);
#if AS_X86
            __asm__("" : "+v"(row)); /* one load, not one for each product */
#endif
            AS_UNROLL for (int j = 0; j < cols; j++) sum[i][j] += row * column[j];
        }
    }
    AS_UNROLL for (int i = 0; i < rows; i++) {
        as_vec total = as_sum_four(sum[i]);
        AS_UNROLL for (int j = 0; j < cols; j++) sums[i * tile.sum_step + j * tile.gap] = total[j];
    }
}

static int tile_cols(const thin_rows *x) { return x->m == 1 ? 4 : 3; }

/* `count` tiles, `stride` bytes apart. With several passes over a tile, each fetches its share of the next one. */
AS_INLINE void dot_tiles(float *sums, const thin_rows *x, dot_tile tile, int64_t stride, int64_t count, int64_t dtype) {
    int64_t passes = as_ceil_div(x->m, ROW_TILE), fetch_step = AS_LINE / passes, share = stride / passes;
    for (; count--; sums++, tile.b += stride) {
        uintptr_t fetch = (uintptr_t)tile.b + FETCH_AHEAD_BYTES * (passes > 1 ? 2 : 1) + (passes - 1) * share;
        if (x->m == 1) dot(sums, x->a, x, tile, fetch, AS_LINE, 1, 4, dtype);
        else
            for (int64_t row = 0; row < x->m; row += ROW_TILE, fetch += share)
                dot(sums + row * tile.sum_step, x->a + row * x->a_step, x, tile, fetch, fetch_step, ROW_TILE, 3, dtype);
    }
}

/* With a gap of 0, a tile is one column over and over. */
AS_OUTLINE void dot_spread(float *sums, int64_t step, const thin_rows *x, as_view b, int64_t gap, int64_t count) {
    int64_t stride = b.col_stride * as_size_of(b.dtype);
    AS_WITH_DTYPE(b.dtype, dot_tiles, sums, x, (dot_tile){b.data, gap * stride, gap, step}, stride, count);
}

/* For a b whose columns are dense, as a Linear's weight is. */
static void dot_columns(const as_product *product, const thin_rows *x, as_range range, float *sums) {
    int64_t step = SUM_FLOATS / as_round_up(x->m, ROW_TILE) / 48 * 48;
    for (int64_t first = range.begin; first < range.end; first += step) {
        int64_t count = as_min(step, range.end - first), tiles = count / tile_cols(x), done = tiles * tile_cols(x);
        as_view b = as_view_from(as_weights(product, 0), 0, first);
        as_zero_block(sums + count / AS_LANES * AS_LANES, step, x->m, count % AS_LANES);
        dot_spread(sums, step, x, b, tiles, tiles);
        dot_spread(sums + done, step, x, as_view_from(b, 0, done), 0, count - done);
        for (int64_t at = x->k / AS_LANES * AS_LANES; at < x->k; at++)
            for (int64_t col = 0; col < count; col++) {
                float weight = as_get(b.data, col * b.col_stride + at, b.dtype);
                for (int64_t i = 0; i < x->m; i++) sums[i * step + col] += x->a[i * x->a_step + at] * weight;
            }
        as_finish(&product->epilogue, sums, step, 0, first, x->m, count);
    }
}

AS_INLINE void sweep(float *sums, int64_t step, const thin_rows *x, const as_view *b, int64_t cols, int64_t dtype) {
    int64_t stride = b->row_stride, m = x->m, k = x->k, a_step = x->a_step;
    const void *data = b->data;
    for (int64_t at = 0; at < k; at += SWEEP_DEPTH)
        for (int64_t col = 0; col < cols; col += AS_LANES) {
            as_vec row[SWEEP_DEPTH];
            AS_UNROLL for (int j = 0; j < SWEEP_DEPTH; j++) {
                int64_t index = (at + j) * stride + col;
                __builtin_prefetch((const void *)((uintptr_t)data + (index + SWEEP_DEPTH * stride) * as_size_of(dtype)));
                row[j] = at + j < k ? as_read_part(data, index, cols - col, dtype) : (as_vec){0};
            }
            for (int64_t i = 0; i < m; i++) {
                as_vec sum = as_load(sums + i * step + col);
                AS_UNROLL for (int j = 0; j < SWEEP_DEPTH; j++) sum += x->a[i * a_step + at + j] * row[j];
                as_store(sums + i * step + col, sum);
            }
        }
}

/* For a b whose rows are dense, as GPT-2's weights are. */
static void sweep_rows(const as_product *product, const thin_rows *x, as_range range, float *sums) {
    int64_t step = SWEEP_FLOATS / x->m / 16 * 16;
    for (int64_t first = range.begin; first < range.end; first += step) {
        int64_t cols = as_min(step, range.end - first);
        as_view b = as_view_from(as_weights(product, 0), 0, first);
        as_zero_block(sums, step, x->m, cols);
        AS_WITH_DTYPE(b.dtype, sweep, sums, step, x, &b, cols);
        as_finish(&product->epilogue, sums, step, 0, first, x->m, cols);
    }
}

void as_thin_matmul(const as_team *team, const as_matmul_args *args) {
    int64_t total = 0;
    for (int64_t i = 0; i < args->count; i++) total += as_round_up(args->products[i].n, 16);
    as_range share = as_split(team, total, 16);
    if (share.begin == share.end) return;
    float *sums = (float *)team->workspace + team->id * own_floats(args), *a = sums + SUM_FLOATS;
    thin_rows x = {a, row_step(args), args->m, args->k};
    as_read_matrix(a, x.a_step, &args->a, 0, x.m, x.k);
    if (x.m > 1) as_zero_block(a + x.m * x.a_step, x.a_step, as_round_up(x.m, ROW_TILE) - x.m, x.k);
    for (const as_product *product = args->products; product < args->products + args->count; product++) {
        as_range range = {as_max(share.begin, 0), as_min(share.end, product->n)};
        if (product->b_k_stride == 1) dot_columns(product, &x, range, sums);
        else sweep_rows(product, &x, range, sums);
        share.begin -= as_round_up(product->n, 16), share.end -= as_round_up(product->n, 16);
    }
}
