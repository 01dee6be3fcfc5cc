/* The blocking of the int8 matmul. A block of a's rows is quantized once. A task then takes some columns of b through
   the whole depth: it quantizes a slice of them, multiplies all the rows by it, and meanwhile fetches the next slice.
   So b is read once for each block, in any format, and its integers never leave the core's own caches.

   A caller that keeps b's integers makes them with as_quantize_panels, by the same code. The result has the same bits. */
#include "int8/int8.h"
#include "matmul/matmul.h"

enum { BLOCK_ROWS = 1056, PART_ROWS = 24, TASK_COLS = 64, TASK_PANELS = TASK_COLS / AS_NR };
enum { STRIP_ROWS = AS_LANES == 16 ? 48 : 96 };
enum { STAGED_STEP = AS_INT8_SLICE + AS_LINE / 4, LANES_STEP = AS_INT8_SLICE / 2 + AS_LINE / 4 };

/* A thread's own memory. */
typedef struct {
    as_weight_panel panels[TASK_PANELS];
    _Alignas(AS_LINE) float staged[(AS_LANES + AS_MR) * STAGED_STEP];
    _Alignas(AS_LINE) int32_t lanes[AS_LANES * LANES_STEP];
    _Alignas(AS_LINE) float sums[];
} scratch;

static int64_t slice_depth(int64_t k) { return as_even_pieces(k, AS_INT8_SLICE, AS_ROTATED); }

static int64_t depth_at(const as_blocking *plan, int64_t start) {
    return as_min(plan->slice_depth, plan->args->k - start);
}

/* A packed block is [slice][token panel]. This is the byte at which a row's panel starts. */
static int64_t panel_at(const as_blocking *plan, int64_t row, int64_t start) {
    int64_t lanes = plan->args->integers.token_lanes, chunks = as_ceil_div(depth_at(plan, start), AS_ROTATED);
    int64_t slice_bytes = plan->block_rows / AS_MR * as_token_panel_bytes(plan->slice_depth / AS_ROTATED, lanes);
    return start / plan->slice_depth * slice_bytes + row / AS_MR * as_token_panel_bytes(chunks, lanes);
}

/* A job for rows that have been written to `staged` as floats. It fills their last chunk with zeros. */
static as_quantizing staged_rows(float *staged, int64_t rows, int64_t depth) {
    int64_t filled = as_round_up(depth, AS_LANES), chunks = as_ceil_div(depth, AS_ROTATED);
    as_zero_block(staged + filled, STAGED_STEP, rows, chunks * AS_ROTATED - filled);
    return (as_quantizing){staged, AS_F32, STAGED_STEP, rows, chunks};
}

/* A job for the rows of a view, which are read where they are if they can be. */
static as_quantizing rows_of(as_view view, int64_t rows, int64_t depth, float *staged) {
    if (view.col_stride == 1 && depth % AS_ROTATED == 0 && view.dtype != AS_F16)
        return (as_quantizing){view.data, view.dtype, view.row_stride, rows, depth / AS_ROTATED};
    as_read_block(staged, STAGED_STEP, &view, rows, depth);
    return staged_rows(staged, rows, depth);
}

static void pack_tokens(as_token_panel *panel, const as_blocking *plan, int64_t row, int64_t rows, int64_t start,
                        scratch *mine) {
    const as_integer_loops *loops = &plan->args->integers;
    int64_t depth = depth_at(plan, start), lanes = loops->token_lanes;
    if (rows < AS_MR) __builtin_memset(panel, 0, (uint64_t)as_token_panel_bytes(as_ceil_div(depth, AS_ROTATED), lanes));
    for (int64_t done = 0, count; done < rows; done += count) {
        count = rows - done;
        int64_t first = as_true_row(plan, row + done, &count);
        as_view view = as_matrix_from(&plan->args->a, first, start, &count);
        as_quantizing job = rows_of(view, count, depth, mine->staged);
        job.lanes = panel->lanes + done * lanes, job.row_step = lanes, job.chunk_step = AS_MR * lanes;
        job.scales = panel->scales + done, job.offsets = panel->offsets + done;
        loops->quantize(&job);
    }
}

static void pack_rows(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    for (int64_t row = part * PART_ROWS, end = as_min(span.rows, row + PART_ROWS); row < end; row += AS_MR)
        for (int64_t start = 0; start < plan->args->k; start += plan->slice_depth)
            pack_tokens((as_token_panel *)((char *)packed + panel_at(plan, row, start)), plan, span.row + row,
                        as_min(AS_MR, end - row), start, (scratch *)own);
}

/* Fills one vector of a panel with up to AS_LANES columns. */
static void pack_weights(as_weight_panel *panel, int64_t vector, const as_blocking *plan, as_column_block columns,
                         int64_t start, scratch *mine) {
    const as_integer_loops *loops = &plan->args->integers;
    int64_t depth = depth_at(plan, start), lanes = as_round_up(depth, AS_ROTATED) / loops->lane_values;
    float *to = (float *)&panel->lanes[0][vector];
    panel->scales[vector] = (as_vec){0};
    if (columns.cols <= 0) {
        as_zero_block(to, AS_NR, lanes, AS_LANES);
        return;
    }
    as_quantizing job;
    if (as_is_packed(columns.product)) {
        as_packed_rows rows = as_packed_at(plan, (as_row_block){0}, columns, start);
        rows.packing->unpack(&rows, mine->staged, STAGED_STEP, AS_F32);
        job = staged_rows(mine->staged, columns.cols, depth);
    } else {
        as_view rows = as_transposed(as_weights_at((as_row_block){0}, columns, start));
        job = rows_of(rows, columns.cols, depth, mine->staged);
    }
    job.lanes = mine->lanes, job.row_step = LANES_STEP, job.chunk_step = AS_ROTATED / loops->lane_values;
    job.scales = (float *)&panel->scales[vector];
    loops->quantize(&job);
    /* Transposing only moves bits, so a lane goes through it as a float. */
    as_read_block(to, AS_NR, &(as_view){mine->lanes, AS_F32, 1, LANES_STEP}, lanes, columns.cols);
}

/* Kept panels are [panel][slice], each cut down to its own depth. This is the byte at which one starts. */
static int64_t kept_at(const as_blocking *plan, int64_t col, int64_t start) {
    int64_t k = plan->args->k, values = plan->args->integers.lane_values;
    int64_t whole = as_ceil_div(k, plan->slice_depth) + as_round_up(k, AS_ROTATED) / values;
    return 4 * (col * whole + AS_NR * (start / plan->slice_depth + start / values));
}

/* Share `s` of `shares` of the weights that these columns need from `start` on. */
static void fetch_share(const as_blocking *plan, as_lookahead *ahead, as_column_block columns, int64_t start, int64_t s,
                        int64_t shares) {
    if (columns.product->panels) {
        int64_t bytes = 4 * AS_NR * (1 + depth_at(plan, start) / plan->args->integers.lane_values) / shares;
        const char *first = columns.product->panels + kept_at(plan, columns.col, start) + s * bytes;
        as_view panels = {(void *)first, AS_BOOL, kept_at(plan, AS_NR, 0), 1};
        as_prefetch_later(ahead, &panels, as_ceil_div(columns.cols, AS_NR), bytes);
        return;
    }
    int64_t first = columns.cols * s / shares, count = columns.cols * (s + 1) / shares - first;
    as_column_block share = {columns.product, columns.col + first, count};
    if (count > 0) as_prefetch_weights(plan, ahead, (as_row_block){0}, share, start);
}

static void multiply_columns(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed,
                             float *own) {
    const as_blocking *plan = (const as_blocking *)stages;
    as_row_block span = as_rows_of(plan, block);
    if (span.rows <= 0) return;
    scratch *mine = (scratch *)own;
    as_column_block columns = as_columns_of(plan, task);
    int64_t k = plan->args->k, panels = as_ceil_div(columns.cols, AS_NR), width = panels * AS_NR;
    int64_t strip = as_even_pieces(span.rows, STRIP_ROWS, AS_MR), strips = as_ceil_div(span.rows, strip);
    const char *kept = columns.product->panels;
    for (int64_t start = 0; start < k; start += plan->slice_depth) {
        int64_t depth = depth_at(plan, start), is_last = start + depth == k;
        for (int64_t col = 0; !kept && col < width; col += AS_LANES) {
            as_column_block part = {columns.product, columns.col + col, as_min(AS_LANES, columns.cols - col)};
            pack_weights(&mine->panels[col / AS_NR], col % AS_NR / AS_LANES, plan, part, start, mine);
        }
        as_column_block coming = !is_last ? columns : next >= 0 ? as_columns_of(plan, next) : (as_column_block){0};
        for (int64_t s = 0; s < strips; s++) {
            int64_t row = s * strip, rows = as_min(strip, span.rows - row);
            float *sums = k > plan->slice_depth ? mine->sums + row * width : mine->sums;
            as_lookahead ahead;
            as_prefetch_nothing(&ahead);
            if (is_last) as_prefetch_finish(plan, &ahead, columns, span.row + row, rows);
            if (coming.product) fetch_share(plan, &ahead, coming, is_last ? 0 : start + depth, s, strips);
            as_integer_factors factors = {(const char *)packed + panel_at(plan, row, start), mine->panels, rows,
                                          as_ceil_div(depth, AS_ROTATED), &ahead};
            as_set_pace(&ahead, panels * as_ceil_div(rows, AS_MR) * factors.chunks);
            for (int64_t p = 0; p < panels; p++) {
                factors.weights = kept ? (const void *)(kept + kept_at(plan, columns.col + p * AS_NR, start)) : mine->panels + p;
                plan->args->integers.multiply(sums + p * AS_NR, width, start > 0, &factors);
            }
            if (is_last) as_finish_rows(plan, columns, sums, width, span.row + row, rows);
        }
    }
}

void as_plan_int8(as_blocking *plan, int64_t threads) {
    const as_matmul_args *args = plan->args;
    as_matmul_args in_lanes = *args; /* the limits on a block count floats, and a lane is as large as one */
    in_lanes.k = as_ceil_div(args->k, args->integers.lane_values), plan->args = &in_lanes;
    as_cut_blocks(plan, (as_block_limits){BLOCK_ROWS, AS_MR, TASK_COLS, AS_NR, AS_INT8_SLICE}, threads);
    plan->args = args, plan->slice_depth = slice_depth(args->k), plan->shares_b = 0;
    plan->stages.pack = pack_rows, plan->stages.use = multiply_columns;
    plan->stages.parts = as_ceil_div(plan->block_rows, PART_ROWS);
    int64_t last_start = (args->k - 1) / plan->slice_depth * plan->slice_depth;
    plan->stages.packed_floats = panel_at(plan, plan->block_rows, last_start) / 4;
    plan->stages.private_floats = (int64_t)sizeof(scratch) / 4 + plan->block_rows * TASK_COLS;
}

int64_t as_quantize_panels_workspace(const void *args, int64_t threads) { return threads * (int64_t)sizeof(scratch); }

static void quantize_panel(const as_team *team, const void *pointer, as_task task) {
    const as_quantize_args *args = pointer;
    as_blocking plan = {.args = &(as_matmul_args){.k = args->k, .integers = args->integers}, .slice_depth = slice_depth(args->k)};
    for (int64_t start = 0, first = task.index * AS_NR; start < args->k; start += plan.slice_depth)
        for (int64_t col = first; col < first + AS_NR; col += AS_LANES) {
            as_column_block part = {&args->weight, col, as_min(AS_LANES, args->weight.n - col)};
            pack_weights((as_weight_panel *)(args->out + kept_at(&plan, first, start)), (col - first) / AS_LANES, &plan, part,
                         start, (scratch *)team->workspace + team->id);
        }
}

void as_quantize_panels(const as_team *team, const void *pointer) {
    const as_quantize_args *args = pointer;
    if (args->out)
        as_share(team, quantize_panel, args, as_ceil_div(args->weight.n, AS_NR), as_weight_bytes(&args->weight, args->k));
}
