/* GEMM of the transposes, for tens of rows and a b whose columns are dense, as a Linear's weight is. The operands swap
   roles: a is packed into B panels, and b is read unpacked (other types are only widened). So a and the result are
   transposed instead of the weights, which with few rows is far less to move. */
#include "matmul/matmul.h"

enum {
    BLOCK_ROWS = 256,
    PART_ROWS = AS_NR < 16 ? AS_NR : 16, /* a cache line of a panel */
    NARROW_COLS = 48, /* whole A panels and whole vectors */
    WIDE_COLS = 2 * NARROW_COLS,
};

static int64_t slice_depth(void) {
    return AS_LANES == 16 ? as_gemm_depth() * 4 / 3 / 64 * 64 : as_gemm_depth() * 3 / 2;
}
static int64_t widened_step(void) { return slice_depth() + AS_LINE / 4; }

/* Panels are filled evenly, since one with a single vector multiplies slowly. */
static int64_t panel_rows(as_row_block span) { return as_even_pieces(span.rows, AS_NR, PART_ROWS); }

/* A packed block is [panel][depth][row]. */
static void pack_rows(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    int64_t k = plan->args->k, first = part * PART_ROWS, rows = as_min(PART_ROWS, span.rows - first);
    if (rows <= 0) return;
    as_view columns = as_transposed(as_view_rows(plan, own, span.row + first, rows));
    int64_t height = panel_rows(span);
    as_read_block(packed + first / height * AS_NR * k + first % height, AS_NR, &columns, k, rows);
}

/* `sums` is [column][row], for a panel of rows from `row` on. */
static void finish_panel(const as_blocking *plan, float *sums, as_column_block columns, int64_t row, int64_t rows) {
    _Alignas(64) float tile[PART_ROWS * WIDE_COLS];
    for (int64_t i = 0; i < rows; i += PART_ROWS) {
        int64_t count = as_min(PART_ROWS, rows - i);
        as_read_block(tile, WIDE_COLS, &(as_view){sums + i, AS_F32, 1, AS_NR}, count, columns.cols);
        as_finish_rows(plan, columns, tile, WIDE_COLS, row + i, count);
    }
}

/* A slice of some columns of b as rows of floats: where it is, or else widened into `room`. */
static as_view as_floats(float *room, const as_blocking *plan, as_row_block span, as_column_block columns,
                         int64_t start, int64_t depth) {
    if (as_is_packed(columns.product)) {
        as_packed_rows rows = as_packed_at(plan, span, columns, start);
        rows.packing->unpack(&rows, room, widened_step() << plan->paired, plan->paired ? AS_BF16 : AS_F32);
    } else {
        as_view weights = as_transposed(as_weights_at(span, columns, start));
        if (weights.dtype == AS_F32) return weights;
        as_read_block(room, widened_step(), &weights, columns.cols, depth);
    }
    return (as_view){room, AS_F32, widened_step(), 1};
}

static void multiply_columns(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed,
                             float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    if (span.rows <= 0) return;
    as_column_block columns = as_columns_of(plan, task);
    int64_t k = plan->args->k, height = panel_rows(span), panels = as_ceil_div(span.rows, height);
    for (int64_t start = columns.depth.begin; start < columns.depth.end; start += plan->slice_depth) {
        int64_t depth = as_min(plan->slice_depth, k - start), is_last = start + depth == columns.depth.end;
        as_view weights = as_floats(own, plan, span, columns, start, depth);
        as_column_block coming = !is_last ? columns : next >= 0 ? as_columns_of(plan, next) : (as_column_block){0};
        int64_t share = as_ceil_div(coming.cols, panels); /* of the next weights, fetched in each panel's turn */
        for (int64_t p = 0; p < panels; p++) {
            int64_t row = span.row + p * height, rows = as_min(height, span.rows - p * height);
            float *sums = own + WIDE_COLS * (widened_step() + p * AS_NR);
            as_column_block fetched = {coming.product, coming.col + p * share, as_min(share, coming.cols - p * share)};
            as_lookahead ahead;
            as_prefetch_nothing(&ahead);
            if (is_last) as_prefetch_finish(plan, &ahead, columns, row, rows);
            if (fetched.cols > 0) as_prefetch_weights(plan, &ahead, span, fetched, is_last ? coming.depth.begin : start + depth);
            as_set_pace(&ahead, as_prefetch_calls(columns.cols, depth));
            as_factors factors = {weights.data, packed + (p * k + start) * AS_NR, columns.cols, depth, plan->paired};
            as_multiply_unpacked(sums, AS_NR, start > columns.depth.begin, &factors, weights.row_stride, rows, &ahead);
            if (is_last) finish_panel(plan, sums, columns, row, rows);
        }
    }
}

void as_plan_transposed(as_blocking *plan, int64_t threads) {
    as_cut_blocks(plan, (as_block_limits){BLOCK_ROWS, AS_NR, WIDE_COLS, NARROW_COLS, slice_depth()}, threads);
    as_split_if_thin(plan, threads);
    plan->shares_b = 0; /* it packs none */
    plan->stages.pack = pack_rows, plan->stages.use = multiply_columns;
    plan->stages.parts = as_ceil_div(plan->block_rows, PART_ROWS);
    plan->stages.packed_floats = plan->block_rows * plan->args->k;
    plan->stages.private_floats =
        as_max(as_staging_floats(plan, PART_ROWS), (widened_step() + plan->block_rows) * WIDE_COLS);
}
