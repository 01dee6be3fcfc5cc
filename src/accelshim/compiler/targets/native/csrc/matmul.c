/* Matmul. A block of a's rows is packed into bands once. Each task then takes a few panels' worth of columns through
   the whole depth: it copies a slice of b into panels, multiplies every band by them, and meanwhile fetches the next
   slice. So b is read once per block, in any type or orientation, and its copy never leaves the core's own caches. */
#include "matmul.h"

#include "stages.h"

enum { BLOCKED = 1, THIN = 2 }; /* the variants; the first also widens bfloat16 where it could be paired */
enum {
    BLOCK_ROWS = 528,
    LEAST_BLOCK_ROWS = 96,
    PACKED_FLOATS = 4 << 20,
    PART_ROWS = 48,
    STRIP_ROWS = 132, /* a slice of a strip stays in the second-level cache for all of a task's panels */
    SLICE_DEPTH = AS_LANES == 16 ? 384 : 256,
    TASK_PANELS = 64 / AS_PANEL,
};

typedef struct {
    as_stages stages;
    const as_matmul_args *args;
    const as_row_source *source;
    int64_t group_rows, block_rows, blocks_per_group; /* no block crosses into a group with another b */
    int64_t slice_depth, paired;
    int64_t wide_tasks; /* the tasks after these have one panel each, so that the threads finish together */
} layout;

typedef struct {
    int64_t group, row, rows;
} row_block;

typedef struct {
    const as_product *product;
    int64_t col, cols;
} column_block;

static row_block rows_of(const layout *plan, int64_t block) {
    int64_t group = block / plan->blocks_per_group, inside = block % plan->blocks_per_group * plan->block_rows;
    int64_t row = group * plan->group_rows + inside;
    return (row_block){group, row, as_min(as_min(plan->block_rows, plan->group_rows - inside), plan->args->m - row)};
}

/* Each product's columns are cut into wide tasks, and what is left over comes last, panel by panel. */
static column_block columns_of(const layout *plan, int64_t task) {
    int64_t width = TASK_PANELS * AS_PANEL, wide_left = plan->wide_tasks;
    int64_t narrow = task - plan->wide_tasks;
    for (const as_product *product = plan->args->products;; product++) {
        int64_t wide = as_min(wide_left, product->n / width);
        if (narrow < 0 && task < wide) return (column_block){product, task * width, width};
        int64_t col = wide * width + narrow * AS_PANEL;
        if (narrow >= 0 && col < product->n) return (column_block){product, col, as_min(AS_PANEL, product->n - col)};
        if (narrow >= 0) narrow -= as_ceil_div(product->n - wide * width, AS_PANEL);
        task -= wide, wide_left -= wide;
    }
}

static int64_t staging_step(int64_t k) { return as_round_up(k, AS_LANES) + AS_LANES; }

/* A packed block is [slice][band], so that a pass over one slice reads it front to back. */
static void pack_rows(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const layout *plan = (const layout *)stages;
    row_block span = rows_of(plan, block);
    int64_t k = plan->args->k, first = part * PART_ROWS, rows = as_min(PART_ROWS, span.rows - first), direct = rows;
    if (rows <= 0 || k == 0) return;
    as_view view = {own, AS_F32, staging_step(k), 1};
    if (plan->source) {
        plan->source->write(plan->source->context, own, view.row_stride, span.row + first, rows);
    } else {
        as_view in_place = as_matrix_from(&plan->args->a, span.row + first, 0, &direct);
        if (direct == rows) view = in_place;
        else as_read_matrix(own, view.row_stride, &plan->args->a, span.row + first, rows, k);
    }
    int64_t step = view.col_stride == 1 ? AS_BAND : PART_ROWS; /* follow the source's order in memory */
    for (int64_t i = 0; i < rows; i += step)
        for (int64_t start = 0; start < k; start += plan->slice_depth) {
            int64_t depth = as_min(plan->slice_depth, k - start);
            as_view slice = as_view_from(view, i, start);
            as_pack_bands(packed + start * plan->block_rows + (first + i) * as_round_up(depth, AS_LANES), &slice,
                          as_min(step, rows - i), depth);
        }
}

static as_view weights_at(row_block span, column_block columns, int64_t start) {
    return as_view_from(as_weights(columns.product, span.group), start, columns.col);
}

static void fetch_weights(const layout *plan, as_lookahead *ahead, row_block span, column_block columns,
                          int64_t start) {
    as_view slice = weights_at(span, columns, start);
    as_fetch_later(ahead, &slice, as_min(plan->slice_depth, plan->args->k - start), columns.cols);
}

static void multiply_columns(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed,
                             float *own) {
    const layout *plan = (const layout *)stages;
    row_block span = rows_of(plan, block);
    if (span.rows <= 0) return;
    column_block columns = columns_of(plan, task);
    const as_epilogue *epilogue = &columns.product->epilogue;
    int64_t k = plan->args->k, width = as_round_up(columns.cols, AS_PANEL), start = 0;
    int64_t strip = as_even_pieces(span.rows, STRIP_ROWS, AS_BAND);
    float *panels = own, *sums = own + plan->slice_depth * width;
    do {
        int64_t depth = as_min(plan->slice_depth, k - start), padded = as_round_up(depth, AS_LANES);
        int is_last = start + depth == k;
        for (int64_t col = 0; col < width; col += AS_PANEL) {
            as_view slice = as_view_from(weights_at(span, columns, start), 0, col);
            as_pack_panel(panels + col * depth, &slice, depth, as_min(AS_PANEL, columns.cols - col));
        }
        for (int64_t row = 0; row < span.rows; row += strip) {
            int64_t rows = as_min(strip, span.rows - row), is_bottom = row + rows == span.rows;
            const float *bands = packed + start * plan->block_rows + row * padded;
            float *strip_sums = k > plan->slice_depth ? sums + row * width : sums;
            as_lookahead ahead;
            as_fetch_nothing(&ahead);
            if (is_last) as_fetch_for_finish(&ahead, epilogue, span.row + row, columns.col, rows, columns.cols);
            /* The next weights come last, or the bands would push them out of the cache again. */
            if (is_bottom && !is_last) fetch_weights(plan, &ahead, span, columns, start + depth);
            if (is_bottom && is_last && next >= 0) fetch_weights(plan, &ahead, span, columns_of(plan, next), 0);
            as_set_pace(&ahead, width / AS_PANEL * as_fetch_calls(rows, depth));
            for (int64_t col = 0; col < width; col += AS_PANEL)
                (plan->paired ? as_multiply_pairs : as_multiply)(strip_sums + col, width, start > 0, bands, rows,
                                                                 panels + col * depth, depth, &ahead);
            if (is_last) as_finish(epilogue, strip_sums, width, span.row + row, columns.col, rows, columns.cols);
        }
    } while ((start += plan->slice_depth) < k);
}

static layout lay_out(const as_matmul_args *args, const as_row_source *source, int64_t threads) {
    layout plan = {.stages = {.pack = pack_rows, .use = multiply_columns}, .args = args, .source = source};
    if (args->m == 0) return plan;
    plan.group_rows = args->m;
    int64_t panels = 0, whole_tasks = 0, k = as_round_up(args->k, AS_LANES);
    for (const as_product *product = args->products; product < args->products + args->count; product++) {
        panels += as_ceil_div(product->n, AS_PANEL);
        whole_tasks += product->n / (TASK_PANELS * AS_PANEL);
        if (product->b_group_stride) plan.group_rows = as_min(args->m, args->a.group_rows);
    }
    int64_t groups = as_ceil_div(args->m, plan.group_rows);
    int64_t most_rows = as_min(BLOCK_ROWS, PACKED_FLOATS / as_max(k, 1));
    most_rows = as_min(most_rows, args->m * panels / (4 * threads)); /* few columns: share out rows instead */
    plan.block_rows = as_even_pieces(plan.group_rows, as_max(most_rows, LEAST_BLOCK_ROWS), AS_BAND);
    plan.blocks_per_group = as_ceil_div(plan.group_rows, plan.block_rows);
    plan.slice_depth = as_even_pieces(k, SLICE_DEPTH, 16);

    plan.stages.blocks = groups * plan.blocks_per_group;
    int64_t narrow = threads == 1 || plan.stages.blocks >= 8 * threads ? 0 : threads * TASK_PANELS;
    plan.wide_tasks = as_min(whole_tasks, as_max(0, panels - narrow) / TASK_PANELS);
    plan.stages.tasks = panels - plan.wide_tasks * (TASK_PANELS - 1);
    plan.stages.last_tasks = plan.stages.tasks - plan.wide_tasks;
    plan.stages.parts = as_ceil_div(plan.block_rows, PART_ROWS);
    plan.stages.packed_floats = plan.block_rows * k;
    int staged = source || args->a.group_rows < args->m;
    plan.stages.private_floats =
        as_max((plan.slice_depth + plan.block_rows) * TASK_PANELS * AS_PANEL, staged ? PART_ROWS * staging_step(k) : 0);
    return plan;
}

/* Whether both operands are bfloat16 that lie two by two along the depth. */
static int can_pair(const as_matmul_args *args) {
    const as_matrix *a = &args->a;
    int can = AS_PAIRS && a->dtype == AS_BF16 && a->col_stride == 1;
    can = can && (args->k | a->row_stride | a->group_stride) % 2 == 0;
    for (const as_product *p = args->products; p < args->products + args->count; p++)
        can = can && p->b_dtype == AS_BF16 && p->b_k_stride == 1 && (p->b_n_stride | p->b_group_stride) % 2 == 0;
    return can;
}

/* Packing only moves bits, so a pair can go through it as one float. `copy` gets the arguments so described. */
static layout choose_layout(as_matmul_args *copy, const as_matmul_args *args, const as_row_source *source,
                            int64_t threads) {
    if (source || args->variant == BLOCKED || !can_pair(args)) return lay_out(args, source, threads);
    *copy = *args;
    copy->k /= 2, copy->a.dtype = AS_F32, copy->a.row_stride /= 2, copy->a.group_stride /= 2;
    for (as_product *p = copy->products; p < copy->products + copy->count; p++)
        p->b_dtype = AS_F32, p->b_n_stride /= 2, p->b_group_stride /= 2;
    layout plan = lay_out(copy, 0, threads);
    plan.paired = 1;
    return plan;
}

int64_t as_blocked_bytes(const as_matmul_args *args, const as_row_source *source, int64_t threads) {
    as_matmul_args copy;
    layout plan = choose_layout(&copy, args, source, threads);
    return as_stages_bytes(&plan.stages, threads);
}

void as_blocked_matmul(const as_team *team, const as_matmul_args *args, const as_row_source *source) {
    as_matmul_args copy;
    layout plan = choose_layout(&copy, args, source, team->size);
    as_run_stages(team, &plan.stages);
}

/* The most rows for which the thin form is the faster. */
static int64_t thin_rows(const as_matmul_args *args) {
    return args->products[0].b_k_stride != 1 ? 8 : can_pair(args) ? 12 : 24;
}

static int is_thin(const as_matmul_args *args) {
    return as_thin_suits(args) && args->variant != BLOCKED && (args->variant == THIN || args->m <= thin_rows(args));
}

int64_t as_matmul_variants(const void *pointer) {
    const as_matmul_args *args = pointer;
    if (args->m <= 4) return 0;
    return as_thin_suits(args) ? THIN : can_pair(args) ? BLOCKED : 0;
}

int64_t as_matmul_workspace(const void *args, int64_t threads) {
    return is_thin(args) ? as_thin_bytes(args, threads) : as_blocked_bytes(args, 0, threads);
}

void as_matmul(const as_team *team, const void *args) {
    if (is_thin(args)) as_thin_matmul(team, args);
    else as_blocked_matmul(team, args, 0);
}
