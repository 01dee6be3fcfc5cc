/* GEMM with b packed into B panels. A task takes some columns through the whole depth: it copies a slice of b,
   multiplies all the rows of a block by it, and meanwhile fetches the next slice. So b is read once per block, in any
   type or orientation, and its copy never leaves the core's own caches. Where blocks are made small so that many
   threads have work, they would all copy the same b. Then the team copies it once, and shares it. */
#include "matmul/matmul.h"

enum { BLOCK_ROWS = 528, PART_ROWS = 48, TASK_COLS = 64 };

/* A slice of a strip takes under a third of the second-level cache, and stays there for all of a task's panels. */
static int64_t strip_rows(void) {
    int64_t rows = as_l2_bytes * 3 / 10 / (4 * as_gemm_depth());
    return AS_CLAMP(rows, 48, 132) / AS_MR * AS_MR;
}

/* A packed block is [slice][A panel], so that a pass over one slice reads it front to back. */
static void pack_rows(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    int64_t k = plan->args->k, first = part * PART_ROWS, rows = as_min(PART_ROWS, span.rows - first);
    if (rows <= 0 || k == 0) return;
    as_view view = as_view_rows(plan, own, span.row + first, rows);
    int64_t step = view.col_stride == 1 ? AS_MR : PART_ROWS; /* follow the source's order in memory */
    for (int64_t i = 0; i < rows; i += step)
        for (int64_t start = 0; start < k; start += plan->slice_depth) {
            int64_t depth = as_min(plan->slice_depth, k - start);
            as_view slice = as_view_from(view, i, start);
            as_pack_a(packed + start * plan->block_rows + (first + i) * as_round_up(depth, AS_LANES), &slice,
                          as_min(step, rows - i), depth);
        }
}

/* Rows that are made on demand need no second copy where they can be read unpacked. A block is then [row][depth]. */
static int reads_source_unpacked(const as_blocking *plan) { return AS_LANES == 16 && plan->source; }
static int64_t source_step(const as_blocking *plan) { return as_odd_lines(plan->args->k + AS_LANES); }

static void write_source_rows(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    int64_t first = part * PART_ROWS, rows = as_min(PART_ROWS, span.rows - first), step = source_step(plan);
    if (rows <= 0 || plan->args->k == 0) return;
    plan->source->write(plan->source->context, packed + first * step, step, span.row + first, rows);
}

static void pack_columns(float *panel, const as_blocking *plan, as_row_block span, as_column_block columns,
                         int64_t start, int64_t depth) {
    if (as_is_packed(columns.product)) {
        int64_t filled = as_round_up(columns.cols, AS_LANES);
        as_unpack_transposed(panel, AS_NR, as_packed_at(plan, span, columns, start), (int)plan->paired);
        as_zero_block(panel + filled, AS_NR, depth, AS_NR - filled);
    } else {
        as_view slice = as_weights_at(span, columns, start);
        as_pack_b(panel, &slice, depth, columns.cols);
    }
}

/* Shared panels are [panel][depth], through all the products. */
static float *shared_panel(const as_blocking *plan, const as_product *product, int64_t col, int64_t start) {
    return plan->panels + (as_first_column(plan, product) + col) * plan->args->k + start * AS_NR;
}

static int64_t panel_count(const as_blocking *plan) {
    return as_first_column(plan, plan->args->products + plan->args->count) / AS_NR;
}

int64_t as_shared_b_bytes(const as_blocking *plan) {
    return plan->shares_b ? as_round_up(4 * panel_count(plan) * AS_NR * plan->args->k, AS_LINE) : 0;
}

static void pack_shared_slice(const as_team *team, const void *context, as_task task) {
    const as_blocking *plan = context;
    const as_product *product = plan->args->products;
    int64_t col = task.index % panel_count(plan) * AS_NR, start = task.index / panel_count(plan) * plan->slice_depth;
    for (; col >= product->n; product++) col -= as_round_up(product->n, AS_NR);
    pack_columns(shared_panel(plan, product, col, start), plan, (as_row_block){0},
                 (as_column_block){product, col, as_min(AS_NR, product->n - col)}, start,
                 as_min(plan->slice_depth, plan->args->k - start));
}

void as_pack_shared_b(const as_team *team, const as_blocking *plan) {
    int64_t slices = as_ceil_div(plan->args->k, plan->slice_depth);
    as_share(team, pack_shared_slice, plan, slices * panel_count(plan), as_shared_b_bytes(plan));
}

static void multiply_columns(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed,
                             float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    if (span.rows <= 0) return;
    as_column_block columns = as_columns_of(plan, task);
    int64_t k = plan->args->k, width = as_round_up(columns.cols, AS_NR), start = columns.depth.begin;
    int64_t strip = as_even_pieces(span.rows, strip_rows(), AS_MR);
    float *panels = own, *sums = own + plan->slice_depth * width;
    do {
        int64_t depth = as_min(plan->slice_depth, k - start);
        int is_last = start + depth == columns.depth.end, adds = start > columns.depth.begin;
        for (int64_t col = 0; !plan->shares_b && col < width; col += AS_NR) {
            as_column_block part = {columns.product, columns.col + col, as_min(AS_NR, columns.cols - col)};
            pack_columns(panels + col * depth, plan, span, part, start, depth);
        }
        for (int64_t row = 0; row < span.rows; row += strip) {
            int64_t rows = as_min(strip, span.rows - row), is_bottom = row + rows == span.rows;
            float *strip_sums = k > plan->slice_depth ? sums + row * width : sums;
            as_lookahead ahead;
            as_prefetch_nothing(&ahead);
            if (is_last) as_prefetch_finish(plan, &ahead, columns, span.row + row, rows);
            /* The next weights come last, or the rows would push them out of the cache again. */
            if (is_bottom && !plan->shares_b && (!is_last || next >= 0)) {
                as_column_block coming = is_last ? as_columns_of(plan, next) : columns;
                as_prefetch_weights(plan, &ahead, span, coming, is_last ? coming.depth.begin : start + depth);
            }
            as_set_pace(&ahead, width / AS_NR * as_prefetch_calls(rows, depth));
            as_factors factors = {.count = rows, .depth = depth, .paired = plan->paired};
            for (int64_t col = 0; col < width; col += AS_NR) {
                factors.panel = plan->shares_b ? shared_panel(plan, columns.product, columns.col + col, start)
                                               : panels + col * depth;
                if (reads_source_unpacked(plan)) {
                    factors.rows = packed + row * source_step(plan) + start;
                    as_multiply_unpacked(strip_sums + col, width, adds, &factors, source_step(plan),
                                         columns.cols - col, &ahead);
                } else if (stages->parts) {
                    factors.rows = packed + start * plan->block_rows + row * as_round_up(depth, AS_LANES);
                    as_multiply(strip_sums + col, width, adds, &factors, &ahead);
                } else {
                    as_view a = as_matrix_from(&plan->args->a, span.row + row, start, &rows);
                    factors.rows = a.data;
                    as_multiply_unpacked(strip_sums + col, width, adds, &factors, a.row_stride, columns.cols - col,
                                         &ahead);
                }
            }
            if (is_last) as_finish_rows(plan, columns, strip_sums, width, span.row + row, rows);
        }
    } while ((start += plan->slice_depth) < columns.depth.end);
}

/* Rows can be read in place if in every block they are dense floats, evenly spaced. With narrower vectors, the slower
   loop costs more than packing them does. */
static int skips_packing_a(const as_blocking *plan) {
    const as_matrix *a = &plan->args->a;
    if (AS_LANES < 16 || plan->source || plan->skips_rows || a->dtype != AS_F32 || a->col_stride != 1) return 0;
    return a->group_rows >= plan->group_rows || a->group_stride == a->group_rows * a->row_stride;
}

void as_plan_gemm(as_blocking *plan, int64_t threads) {
    as_cut_blocks(plan, (as_block_limits){BLOCK_ROWS, AS_MR, TASK_COLS, AS_NR, as_gemm_depth()}, threads);
    as_split_if_thin(plan, threads);
    plan->stages.pack = pack_rows, plan->stages.use = multiply_columns;
    plan->stages.private_floats = (plan->slice_depth + plan->block_rows) * TASK_COLS;
    if (skips_packing_a(plan)) return;
    plan->stages.parts = as_ceil_div(plan->block_rows, PART_ROWS);
    if (reads_source_unpacked(plan)) {
        plan->stages.pack = write_source_rows, plan->stages.packed_floats = plan->block_rows * source_step(plan);
        return;
    }
    plan->stages.packed_floats = plan->block_rows * as_round_up(plan->args->k, AS_LANES);
    plan->stages.private_floats = as_max(plan->stages.private_floats, as_staging_floats(plan, PART_ROWS));
}
