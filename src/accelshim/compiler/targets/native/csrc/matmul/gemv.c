/* GEMV: matmul of a few rows, as in a language model's decode step. Reading b is the whole cost, so each task makes
   its own copy of a, and reads its share of b straight into registers, in a few long streams. */
#include "matmul/matmul.h"

enum { MOST_ROWS = AS_MOST_DOT_ROWS, ROW_TILE = AS_DOT_ROWS, SUM_FLOATS = 16384 };
enum { SWEEP_STREAMS = 8, SWEEP_PARTS = 8, LONG_ROW = 16384 };
enum { TALL_TILE = 6, TALL_COLS = AS_LANES == 16 ? 4 : 2 }; /* takes five or six beams in one pass */
enum { FETCH_AHEAD_BYTES = 512, FAR_FETCH_AHEAD_BYTES = 2048 };

int as_gemv_suits(const as_matmul_args *args) {
    if (args->m == 0 || args->m > MOST_ROWS || args->k == 0 || args->integers.multiply) return 0;
    for (const as_product *product = args->products; product < args->products + args->count; product++) {
        if (product->b_group_stride && args->a.group_rows < args->m) return 0;
        if (product->b_k_stride != 1 && product->b_n_stride != 1) return 0;
        if (as_is_packed(product) && args->m > product->packing.dot_rows) return 0;
    }
    return 1;
}

static int64_t row_step(const as_matmul_args *args) { return as_round_up(args->k, 16) + 16; }
static int64_t a_floats(const as_matmul_args *args) { return as_round_up(args->m, ROW_TILE) * row_step(args); }

/* The sums, the copy of a, and the room of an as_packed_dot. */
static int64_t own_floats(const as_matmul_args *args) {
    return SUM_FLOATS + a_floats(args) + as_max(2 * a_floats(args), AS_MOST_DOT_ROWS * row_step(args));
}

/* Where b's rows are dense and short, threads share out its rows, in parts that do not depend on their number. */
static int64_t parts_of(const as_matmul_args *args, const as_product *product) {
    if (product->b_k_stride == 1) return 0;
    return product->n > LONG_ROW ? 1 : as_min(SWEEP_PARTS, as_ceil_div(args->k, 4 * SWEEP_STREAMS));
}

static int64_t partial_floats(const as_matmul_args *args, const as_product *product) {
    return parts_of(args, product) * args->m * as_round_up(product->n, 16);
}

int64_t as_gemv_bytes(const as_matmul_args *args, int64_t threads) {
    int64_t floats = threads * own_floats(args);
    for (int64_t i = 0; i < args->count; i++) floats += partial_floats(args, &args->products[i]);
    return 4 * floats;
}

typedef struct {
    const float *a;
    int64_t a_step, m, k;
    char *room;
} a_rows;

/* The columns of a tile are `gap` apart, so that each is followed in memory by the same column of the next tile. */
typedef struct {
    const char *b;
    int64_t b_gap, gap, sum_step; /* b_gap counts bytes */
} dot_tile;

/* `fetch` is in the first column's stream, and moves on by `fetch_step` for each line that is read. */
AS_INLINE void dot(float *sums, const float *a, const a_rows *x, dot_tile tile, uintptr_t fetch, int64_t fetch_step,
                   int rows, int cols, int64_t dtype) {
    int64_t size = as_size_of(dtype), line_vectors = AS_LINE / (AS_LANES * size), a_step = x->a_step;
    as_vec sum[TALL_TILE][4];
    AS_UNROLL for (int i = 0; i < rows; i++)
        AS_UNROLL for (int j = 0; j < 4; j++) sum[i][j] = (as_vec){0};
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
            AS_UNROLL for (int j = 0; j < cols; j++) sum[i][j] = as_multiply_add(sum[i][j], row, column[j], 0);
        }
    }
    AS_UNROLL for (int i = 0; i < rows; i++) {
        as_vec total = as_sum_four(sum[i]);
        AS_UNROLL for (int j = 0; j < cols; j++) sums[i * tile.sum_step + j * tile.gap] = total[j];
    }
}

static int is_tall(const a_rows *x) { return x->m > ROW_TILE && x->m <= TALL_TILE; }
static int tile_cols(const a_rows *x) { return x->m == 1 ? 4 : is_tall(x) ? TALL_COLS : 3; }

/* `count` tiles, `stride` bytes apart. With several passes over a tile, each fetches its share of the next one. */
AS_INLINE void dot_tiles(float *sums, const a_rows *x, dot_tile tile, int64_t stride, int64_t count, int64_t dtype) {
    int64_t passes = is_tall(x) ? 1 : as_ceil_div(x->m, ROW_TILE);
    int64_t fetch_step = AS_LINE / passes, share = stride / passes;
    int64_t ahead = x->m == 1 ? FETCH_AHEAD_BYTES : FAR_FETCH_AHEAD_BYTES + (passes - 1) * share;
    for (; count--; sums++, tile.b += stride) {
        uintptr_t fetch = (uintptr_t)tile.b + ahead;
        if (x->m == 1) dot(sums, x->a, x, tile, fetch, AS_LINE, 1, 4, dtype);
        else if (is_tall(x)) dot(sums, x->a, x, tile, fetch, AS_LINE, TALL_TILE, TALL_COLS, dtype);
        else
            for (int64_t row = 0; row < x->m; row += ROW_TILE, fetch += share)
                dot(sums + row * tile.sum_step, x->a + row * x->a_step, x, tile, fetch, fetch_step, ROW_TILE, 3, dtype);
    }
}

/* With a gap of 0, a tile is one column over and over. */
AS_OUTLINE void dot_spread(float *sums, int64_t step, const a_rows *x, as_view b, int64_t gap, int64_t count) {
    int64_t stride = b.col_stride * as_size_of(b.dtype);
    AS_WITH_DTYPE(b.dtype, dot_tiles, sums, x, (dot_tile){b.data, gap * stride, gap, step}, stride, count);
}

static void dot_floats(float *sums, int64_t step, const a_rows *x, as_view b, int64_t count) {
    int64_t tiles = count / tile_cols(x), done = tiles * tile_cols(x);
    dot_spread(sums, step, x, b, tiles, tiles);
    dot_spread(sums + done, step, x, as_view_from(b, 0, done), 0, count - done);
    for (int64_t at = x->k / AS_LANES * AS_LANES; at < x->k; at++)
        for (int64_t col = 0; col < count; col++) {
            float weight = as_get(b.data, col * b.col_stride + at, b.dtype);
            for (int64_t i = 0; i < x->m; i++) sums[i * step + col] += x->a[i * x->a_step + at] * weight;
        }
}

/* For a b whose columns are dense, as a Linear's weight is. */
static void dot_columns(const as_product *product, const a_rows *x, as_range range, float *sums) {
    int64_t step = SUM_FLOATS / as_round_up(x->m, ROW_TILE) / 48 * 48, stride = product->b_n_stride;
    const as_packing *packing = &product->packing;
    as_packed_dot *for_few = x->m == 1 ? packing->dot_one : x->m == 2 ? packing->dot_two : 0;
    as_packed_dot *packed_dot = for_few ? for_few : packing->dot;
    for (int64_t first = range.begin; first < range.end; first += step) {
        int64_t count = as_min(step, range.end - first);
        as_zero_block(sums + count / AS_LANES * AS_LANES, step, x->m, count % AS_LANES);
        if (as_is_packed(product))
            packed_dot(&(as_packed_rows){product->b, packing, packing->first + first * stride, stride, count, x->k},
                       &(as_few_rows){x->a, x->a_step, x->m, x->room}, sums, step);
        else dot_floats(sums, step, x, as_view_from(as_weights(product, 0), 0, first), count);
        as_run_epilogue(&product->epilogue, sums, step, 0, first, x->m, count);
    }
}

/* Adds SWEEP_STREAMS rows of b, `gap` apart from row `first` on, times their elements of a. */
AS_INLINE void sweep(float *sums, int64_t step, const a_rows *x, const as_view *b, int64_t first, int64_t gap,
                     int64_t cols, int64_t dtype) {
    _Alignas(64) float factors[MOST_ROWS][SWEEP_STREAMS];
    int64_t size = as_size_of(dtype), m = x->m, b_gap = gap * b->row_stride * size;
    for (int64_t i = 0; i < m; i++)
        for (int j = 0; j < SWEEP_STREAMS; j++) factors[i][j] = x->a[i * x->a_step + first + j * gap];
    const char *data = as_offset(b->data, first * b->row_stride, dtype);
    for (int64_t col = 0; col < cols; col += AS_LANES, data += AS_LANES * size) {
        as_vec row[SWEEP_STREAMS];
        if ((col * size & (AS_LINE - 1)) == 0) {
            AS_UNROLL for (int j = 0; j < SWEEP_STREAMS; j++)
                __builtin_prefetch((const void *)((uintptr_t)data + j * b_gap + FETCH_AHEAD_BYTES), 0, 2);
        }
        AS_UNROLL for (int j = 0; j < SWEEP_STREAMS; j++) row[j] = as_read(data + j * b_gap, 0, dtype);
        for (int64_t i = 0; i < m; i++) {
            as_vec sum = as_load(sums + i * step + col);
            AS_UNROLL for (int j = 0; j < SWEEP_STREAMS; j++) sum += factors[i][j] * row[j];
            as_store(sums + i * step + col, sum);
        }
    }
}

/* For a b whose rows are dense, as GPT-2's weights are: the sums over some of its rows. */
static void sweep_part(float *sums, int64_t step, const a_rows *x, const as_view *b, as_range rows, int64_t cols) {
    int64_t gap = (rows.end - rows.begin) / SWEEP_STREAMS, whole = cols / AS_LANES * AS_LANES;
    as_zero_block(sums, step, x->m, cols);
    for (int64_t row = rows.begin; row < rows.begin + gap; row++)
        AS_WITH_DTYPE(b->dtype, sweep, sums, step, x, b, row, gap, whole);
    for (int64_t row = rows.begin; row < rows.end; row++)
        for (int64_t col = row < rows.begin + gap * SWEEP_STREAMS ? whole : 0; col < cols; col += AS_LANES) {
            as_vec weights = as_read_part(b->data, row * b->row_stride + col, cols - col, b->dtype);
            for (int64_t i = 0; i < x->m; i++)
                *(as_vec *)(sums + i * step + col) += x->a[i * x->a_step + row] * weights;
        }
}

/* `partials` is [part][row][column]. */
static void sweep_share(as_task task, const as_product *product, const a_rows *x, int64_t parts, float *partials) {
    int64_t step = as_round_up(product->n, 16), depth = as_round_up(as_ceil_div(x->k, parts), SWEEP_STREAMS);
    as_range share = as_split(task, parts * step, 16);
    for (int64_t at = share.begin, count; at < share.end; at += count) {
        int64_t part = at / step, col = at % step;
        count = as_min(as_min(share.end - at, step - col), 4 * SUM_FLOATS / x->m / 16 * 16);
        as_view b = as_view_from(as_weights(product, 0), 0, col);
        as_range rows = {as_min(part * depth, x->k), as_min((part + 1) * depth, x->k)};
        sweep_part(partials + part * x->m * step + col, step, x, &b, rows, as_min(count, product->n - col));
    }
}

static void add_parts(as_task task, const as_product *product, int64_t m, int64_t parts, float *partials) {
    int64_t step = as_round_up(product->n, 16);
    as_range share = as_split(task, product->n, 16);
    for (int64_t row = m; row < parts * m; row++) {
        float *to = partials + row % m * step;
        for (int64_t col = share.begin; col < share.end; col += AS_LANES)
            *(as_vec *)(to + col) += as_load(partials + row * step + col);
    }
    as_run_epilogue(&product->epilogue, partials + share.begin, step, 0, share.begin, m, share.end - share.begin);
}

static float *first_partials(const as_team *team, const as_matmul_args *args) {
    return (float *)team->workspace + team->size * own_floats(args);
}

static void multiply_share(const as_team *team, const void *pointer, as_task task) {
    const as_matmul_args *args = pointer;
    const as_product *products = args->products, *end = products + args->count;
    float *sums = (float *)team->workspace + team->id * own_floats(args), *a = sums + SUM_FLOATS;
    a_rows x = {a, row_step(args), args->m, args->k, (char *)(a + a_floats(args))};
    as_read_matrix(a, x.a_step, &args->a, 0, x.m, x.k);
    if (x.m > 1) as_zero_block(a + x.m * x.a_step, x.a_step, as_round_up(x.m, ROW_TILE) - x.m, x.k);

    int64_t columns = 0, before = 0;
    for (const as_product *p = products; p < end; p++) columns += parts_of(args, p) ? 0 : as_round_up(p->n, 16);
    as_range share = as_split(task, columns, 16);
    float *partials = first_partials(team, args);
    for (const as_product *p = products; p < end; partials += partial_floats(args, p++)) {
        if (parts_of(args, p)) {
            sweep_share(task, p, &x, parts_of(args, p), partials);
        } else {
            dot_columns(p, &x, (as_range){as_max(share.begin - before, 0), as_min(share.end - before, p->n)}, sums);
            before += as_round_up(p->n, 16);
        }
    }
}

static void add_share(const as_team *team, const void *pointer, as_task task) {
    const as_matmul_args *args = pointer;
    float *partials = first_partials(team, args);
    for (const as_product *p = args->products; p < args->products + args->count; partials += partial_floats(args, p++))
        if (parts_of(args, p)) add_parts(task, p, args->m, parts_of(args, p), partials);
}

void as_gemv(const as_team *team, const as_matmul_args *args) {
    int64_t units = 0, bytes = 0, partial_bytes = 0, sweeps = 0;
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        units += as_ceil_div(p->n, 16) * as_max(parts_of(args, p), 1), bytes += as_weight_bytes(p, args->k);
        partial_bytes += 4 * partial_floats(args, p), sweeps |= parts_of(args, p);
    }
    int64_t tasks = as_tasks_for(team, units, bytes);
    /* A part that is cut up is read in shorter runs. */
    as_share(team, multiply_share, args, sweeps ? as_min(tasks, team->size) : tasks, bytes);
    if (partial_bytes) as_share_evenly(team, add_share, args, units, partial_bytes);
}
