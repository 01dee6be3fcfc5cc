/* Matmul of a few rows, as in a language model's decode step. Reading b is the whole cost, so each thread streams its
   share of b straight into registers, keeps its own copy of a, and waits for nobody. */
#include "matmul.h"

enum { MOST_ROWS = 32, ROW_TILE = 4, DOT_COLS = 96, SWEEP_FLOATS = 4096, SWEEP_DEPTH = 4 };
enum { FETCH_AHEAD_BYTES = 2048 };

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
    return as_round_up(args->m, ROW_TILE) * row_step(args) + SWEEP_FLOATS;
}

int64_t as_thin_bytes(const as_matmul_args *args, int64_t threads) { return 4 * threads * own_floats(args); }

typedef struct {
    const float *a;
    int64_t a_step, m, k;
} thin_rows;

/* Dot products of `rows` rows of a with `cols` dense columns of b, `stride` apart. While it reads them it fetches as many
   bytes from `fetch` on, one after another, which suits memory better than following each column. */
AS_INLINE void dot_tile(float *sums, const float *a, int64_t a_step, int64_t k, const void *b, int64_t stride,
                        uintptr_t fetch, int64_t fetch_step, int rows, int cols, int64_t dtype) {
    as_vec sum[ROW_TILE][4];
    AS_UNROLL for (int i = 0; i < rows; i++) AS_UNROLL for (int j = 0; j < 4; j++) sum[i][j] = (as_vec){0};
    for (int64_t at = 0; at + AS_LANES <= k; at += AS_LANES, fetch += fetch_step) {
        AS_UNROLL for (int line = 0; line < cols * AS_LANES * as_size_of(dtype); line += AS_LINE)
            __builtin_prefetch((const void *)(fetch + line));
        as_vec column[4];
        AS_UNROLL for (int j = 0; j < cols; j++) column[j] = as_read(b, j * stride + at, dtype);
        AS_UNROLL for (int i = 0; i < rows; i++) {
            as_vec x = as_load(a + i * a_step + at);
#if AS_X86
            __asm__("" : "+v"(x)); /* one load, not one for each product */
#endif
            AS_UNROLL for (int j = 0; j < cols; j++) sum[i][j] += x * column[j];
        }
    }
    AS_UNROLL for (int i = 0; i < rows; i++) {
        as_vec total = as_sum_four(sum[i]);
        __builtin_memcpy(sums + i * (DOT_COLS + 16), &total, 16);
    }
}

/* Does as many of the columns as fill whole tiles, and returns their number. */
AS_INLINE int64_t dot_tiles(float *sums, const thin_rows *x, const void *b, int64_t stride, int64_t count, int rows,
                            int cols, int64_t dtype) {
    int64_t col = 0, size = as_size_of(dtype), passes = rows < ROW_TILE ? 1 : as_ceil_div(x->m, rows);
    int64_t fetch_step = cols * AS_LANES * size / passes;
    for (; col + cols <= count; col += cols) {
        const void *tile = as_offset(b, col * stride, dtype);
        uintptr_t fetch = (uintptr_t)tile + (uintptr_t)(cols * stride * size + FETCH_AHEAD_BYTES);
        for (int64_t pass = 0; pass < passes; pass++, fetch += x->k / AS_LANES * fetch_step)
            dot_tile(sums + pass * rows * (DOT_COLS + 16) + col, x->a + pass * rows * x->a_step, x->a_step, x->k, tile,
                     stride, fetch, fetch_step, rows, cols, dtype);
    }
    return col;
}

AS_INLINE int64_t dot_typed(float *sums, const thin_rows *x, const void *b, int64_t stride, int64_t count, int64_t dtype) {
    if (x->m == 1) return dot_tiles(sums, x, b, stride, count, 1, 4, dtype);
    return dot_tiles(sums, x, b, stride, count, ROW_TILE, 3, dtype);
}

AS_OUTLINE int64_t dot_whole_tiles(float *sums, const thin_rows *x, const as_view *b, int64_t count) {
    if (b->dtype == AS_F32) return dot_typed(sums, x, b->data, b->col_stride, count, AS_F32);
    if (b->dtype == AS_BF16) return dot_typed(sums, x, b->data, b->col_stride, count, AS_BF16);
    return dot_typed(sums, x, b->data, b->col_stride, count, AS_F16);
}

/* For a b whose columns are dense, as a Linear's weight is. */
static void dot_columns(const as_product *product, const thin_rows *x, as_range range, float *sums) {
    for (int64_t first = range.begin; first < range.end; first += DOT_COLS) {
        int64_t count = as_min(DOT_COLS, range.end - first), step = DOT_COLS + 16;
        as_view b = as_view_from(as_weights(product, 0), 0, first);
        for (int64_t col = dot_whole_tiles(sums, x, &b, count); col < count; col++) {
            as_view repeated = as_view_from(b, 0, col); /* a tile of one column over and over */
            repeated.col_stride = 0;
            dot_whole_tiles(sums + col, x, &repeated, 4);
        }
        for (int64_t at = x->k / AS_LANES * AS_LANES; at < x->k; at++)
            for (int64_t col = 0; col < count; col++) {
                float weight = as_get(b.data, col * b.col_stride + at, b.dtype);
                for (int64_t i = 0; i < x->m; i++) sums[i * step + col] += x->a[i * x->a_step + at] * weight;
            }
        for (int64_t i = 0; i < x->m; i++)
            for (int64_t col = count; col % AS_LANES; col++) sums[i * step + col] = 0;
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
        if (b.dtype == AS_F32) sweep(sums, step, x, &b, cols, AS_F32);
        else sweep(sums, step, x, &b, cols, b.dtype == AS_BF16 ? AS_BF16 : AS_F16);
        as_finish(&product->epilogue, sums, step, 0, first, x->m, cols);
    }
}

void as_thin_matmul(const as_team *team, const as_matmul_args *args) {
    int64_t total = 0;
    for (int64_t i = 0; i < args->count; i++) total += as_round_up(args->products[i].n, 16);
    as_range share = as_split(team, total, 16);
    if (share.begin == share.end) return;
    float *sums = (float *)team->workspace + team->id * own_floats(args), *a = sums + SWEEP_FLOATS;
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
