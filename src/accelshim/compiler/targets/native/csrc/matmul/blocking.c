/* Cuts a matmul into blocks of rows, tasks of columns and slices of the depth. */
#include "matmul/matmul.h"

enum { LEAST_BLOCK_ROWS = 96, BLOCK_FLOATS = 4 << 20, THIN_TASKS = 2 };

int64_t as_l1_bytes = 32 << 10, as_l2_bytes = AS_LANES == 16 ? 1 << 20 : 512 << 10;

void as_use_caches(int64_t l1_bytes, int64_t l2_bytes) {
    if (l1_bytes) as_l1_bytes = l1_bytes;
    if (l2_bytes) as_l2_bytes = l2_bytes;
}

as_row_block as_rows_of(const as_blocking *plan, int64_t block) {
    int64_t group = block / plan->blocks_per_group, inside = block % plan->blocks_per_group * plan->block_rows;
    int64_t row = group * plan->group_rows + inside;
    return (as_row_block){group, row, as_min(as_min(plan->block_rows, plan->group_rows - inside), plan->args->m - row)};
}

void as_keep_rows(as_blocking *plan, const int64_t *distinct, int64_t count) {
    plan->distinct = distinct, plan->group_rows = count;
    plan->block_rows = as_even_pieces(count, plan->block_rows, plan->row_grain);
    plan->stages.blocks = plan->blocks_per_group = as_ceil_div(count, plan->block_rows);
}

int64_t as_first_column(const as_blocking *plan, const as_product *product) {
    int64_t first = 0;
    for (const as_product *p = plan->args->products; p < product; p++) first += as_round_up(p->n, AS_NR);
    return first;
}

static int64_t all_columns(const as_blocking *plan) { return as_first_column(plan, plan->args->products + plan->args->count); }
static int64_t slice_count(const as_blocking *plan) { return as_ceil_div(plan->args->k, plan->slice_depth); }

/* The partial sums are [slice][row][column]. */
static float *partial_at(const as_blocking *plan, int64_t slice, int64_t row, const as_product *product) {
    return plan->partials + (slice * plan->args->m + row) * all_columns(plan) + as_first_column(plan, product);
}

void as_split_if_thin(as_blocking *plan, int64_t threads) {
    if (plan->skips_rows || slice_count(plan) < 2 || threads == 1) return;
    plan->is_thin = plan->stages.blocks * plan->stages.tasks < THIN_TASKS * threads;
    if (plan->is_thin) plan->stages.last_tasks = plan->stages.tasks *= slice_count(plan);
}

int64_t as_partial_bytes(const as_blocking *plan) {
    return plan->is_thin ? as_round_up(4 * slice_count(plan) * plan->args->m * all_columns(plan), AS_LINE) : 0;
}

static void add_partial_rows(const as_team *team, const void *context, as_task task) {
    const as_blocking *plan = context;
    as_range rows = as_split(task, plan->args->m, 1);
    for (const as_product *p = plan->args->products; p < plan->args->products + plan->args->count; p++) {
        for (int64_t row = rows.begin; row < rows.end; row++)
            for (int64_t slice = 1; slice < slice_count(plan); slice++) {
                as_vec *sums = (as_vec *)partial_at(plan, 0, row, p), *more = (as_vec *)partial_at(plan, slice, row, p);
                for (int64_t j = 0; j * AS_LANES < p->n; j++) sums[j] += more[j];
            }
        as_run_epilogue(&p->epilogue, partial_at(plan, 0, rows.begin, p), all_columns(plan), rows.begin, 0,
                        rows.end - rows.begin, p->n);
    }
}

void as_add_partials(const as_team *team, const as_blocking *plan) {
    as_share_evenly(team, add_partial_rows, plan, plan->args->m, as_partial_bytes(plan));
}

void as_finish_rows(const as_blocking *plan, as_column_block columns, float *tile, int64_t row_step, int64_t row,
                    int64_t rows) {
    if (plan->is_thin) {
        float *to = partial_at(plan, columns.depth.begin / plan->slice_depth, row, columns.product) + columns.col;
        as_read_block(to, all_columns(plan), &(as_view){tile, AS_F32, row_step, 1}, rows, columns.cols);
        return;
    }
    for (int64_t done = 0, count; done < rows; done += count) {
        count = rows - done;
        int64_t first = as_true_row(plan, row + done, &count);
        as_run_epilogue(&columns.product->epilogue, tile + done * row_step, row_step, first, columns.col, count,
                        columns.cols);
    }
}

void as_prefetch_finish(const as_blocking *plan, as_lookahead *ahead, as_column_block columns, int64_t row,
                        int64_t rows) {
    int64_t first = as_true_row(plan, row, &rows);
    if (!plan->is_thin) as_prefetch_epilogue(ahead, &columns.product->epilogue, first, columns.col, rows, columns.cols);
}

/* Each product's columns are cut into wide tasks, and what is left over comes last, in narrow ones. */
as_column_block as_columns_of(const as_blocking *plan, int64_t task) {
    as_range depth = {0, plan->args->k};
    if (plan->is_thin) {
        depth.begin = task % slice_count(plan) * plan->slice_depth, task /= slice_count(plan);
        depth.end = as_min(depth.end, depth.begin + plan->slice_depth);
    }
    int64_t wide_left = plan->wide_tasks, narrow = task - plan->wide_tasks;
    for (const as_product *product = plan->args->products;; product++) {
        int64_t wide = as_min(wide_left, product->n / plan->wide_cols), rest = wide * plan->wide_cols;
        if (narrow < 0 && task < wide) return (as_column_block){product, task * plan->wide_cols, plan->wide_cols, depth};
        int64_t col = rest + narrow * plan->narrow_cols;
        if (narrow >= 0 && col < product->n)
            return (as_column_block){product, col, as_min(plan->narrow_cols, product->n - col), depth};
        if (narrow >= 0) narrow -= as_ceil_div(product->n - rest, plan->narrow_cols);
        task -= wide, wide_left -= wide;
    }
}

void as_prefetch_weights(const as_blocking *plan, as_lookahead *ahead, as_row_block span, as_column_block columns,
                         int64_t start) {
    if (as_is_packed(columns.product)) {
        as_prefetch_packed(ahead, as_packed_at(plan, span, columns, start));
    } else {
        as_view slice = as_weights_at(span, columns, start);
        as_prefetch_later(ahead, &slice, as_min(plan->slice_depth, plan->args->k - start), columns.cols);
    }
}

static int64_t staging_step(int64_t k) { return as_round_up(k, AS_LANES) + AS_LANES; }

int64_t as_staging_floats(const as_blocking *plan, int64_t rows) {
    int may_stage = plan->source || plan->skips_rows || plan->args->a.group_rows < plan->args->m;
    return may_stage ? rows * staging_step(plan->args->k) : 0;
}

as_view as_view_rows(const as_blocking *plan, float *staging, int64_t row, int64_t rows) {
    as_view staged = {staging, AS_F32, staging_step(plan->args->k), 1};
    if (plan->source) {
        plan->source->write(plan->source->context, staging, staged.row_stride, row, rows);
        return staged;
    }
    for (int64_t done = 0, count; done < rows; done += count) {
        count = rows - done;
        int64_t first = as_true_row(plan, row + done, &count);
        as_view in_place = as_matrix_from(&plan->args->a, first, 0, &count);
        if (count == rows) return in_place;
        as_read_block(staging + done * staged.row_stride, staged.row_stride, &in_place, count, plan->args->k);
    }
    return staged;
}

void as_cut_blocks(as_blocking *plan, as_block_limits limits, int64_t threads) {
    const as_matmul_args *args = plan->args;
    int64_t pieces = 0, whole_tasks = 0, k = as_round_up(args->k, AS_LANES), depth_grain = AS_PREFETCH_DEPTH;
    int64_t wide_pieces = limits.wide_cols / limits.narrow_cols;
    plan->group_rows = args->m, plan->wide_cols = limits.wide_cols, plan->narrow_cols = limits.narrow_cols;
    for (const as_product *product = args->products; product < args->products + args->count; product++) {
        pieces += as_ceil_div(product->n, limits.narrow_cols);
        whole_tasks += product->n / limits.wide_cols;
        if (as_is_packed(product)) depth_grain = AS_RUN;
        if (product->b_group_stride) plan->group_rows = as_min(args->m, args->a.group_rows);
    }
    int64_t most_rows = as_min(limits.most_rows, BLOCK_FLOATS / as_max(k, 1));
    int64_t fewest_blocks = as_ceil_div(args->m, as_max(most_rows, LEAST_BLOCK_ROWS));
    most_rows = as_min(most_rows, args->m * pieces / (4 * threads)); /* few columns: share out rows instead */
    plan->block_rows = as_even_pieces(plan->group_rows, as_max(most_rows, LEAST_BLOCK_ROWS), limits.row_grain);
    plan->row_grain = limits.row_grain, plan->blocks_per_group = as_ceil_div(plan->group_rows, plan->block_rows);
    plan->slice_depth = as_even_pieces(k, limits.most_depth, depth_grain);

    plan->stages.blocks = as_ceil_div(args->m, plan->group_rows) * plan->blocks_per_group;
    plan->shares_b = plan->group_rows == args->m && plan->stages.blocks > 2 * fewest_blocks;
    int64_t together = as_min(plan->stages.blocks, as_ceil_div(8 * threads, as_max(whole_tasks, 1))); /* in one phase */
    int64_t narrow = as_takes_whole_blocks(plan->stages.blocks, threads) ? 0 : as_ceil_div(threads, together) * wide_pieces;
    plan->wide_tasks = as_min(whole_tasks, as_max(0, pieces - narrow) / wide_pieces);
    plan->stages.tasks = pieces - plan->wide_tasks * (wide_pieces - 1);
    plan->stages.last_tasks = plan->stages.tasks - plan->wide_tasks;
    plan->stages.pack_bytes = plan->block_rows * args->k * as_size_of(args->a.dtype);
    for (const as_product *p = args->products; p < args->products + args->count; p++)
        plan->stages.use_bytes += as_weight_bytes(p, args->k) + 4 * plan->block_rows * p->n;
}
