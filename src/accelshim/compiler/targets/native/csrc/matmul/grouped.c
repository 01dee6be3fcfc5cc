/* Grouped matmul, for a mixture of experts: a matmul for each group that has rows. No other weights are read.

   The whole team works on a large one. The small ones run side by side, each on one thread, or if they are GEMVs and
   few, in pieces of some columns each. */
#include "matmul/matmul.h"

enum { MOST_ROWS = 528 }; /* of one matmul; a GEMM reads its weights again after this many anyway */
enum { TASKS_PER_THREAD = 4 };

static void skip(as_matrix *matrix, int64_t rows, int64_t cols) {
    matrix->data = as_offset(matrix->data, rows * matrix->row_stride + cols * matrix->col_stride, matrix->dtype);
}

static void skip_results(as_epilogue *epilogue, int64_t rows, int64_t cols) {
    skip(&epilogue->out, rows, cols);
    for (as_epilogue_op *op = epilogue->ops; op < epilogue->ops + epilogue->count; op++)
        if (as_has_operand(op)) skip(&op->operand, rows, cols);
}

/* The matmul of some rows by one group's b. Past the last group the depth is 0, which gives zeros. */
static as_matmul_args part_of(const as_grouped_matmul_args *args, int64_t group, int64_t first, int64_t rows) {
    as_matmul_args part = {rows, group < args->groups ? args->k : 0, 0, 0, {0}, args->a, 1, {args->product}};
    as_product *product = part.products;
    if (as_is_packed(product)) product->packing.first += group * product->b_group_stride;
    else if (group < args->groups) product->b = as_weights(product, group).data;
    product->b_group_stride = 0;
    skip(&part.a, first, 0), skip_results(&product->epilogue, first, 0);
    return part;
}

/* Some rows of one group. */
typedef struct {
    int64_t group, first, rows;
} span;

/* Moves on to the next span, from one of zeros at the start. Returns whether there is one. */
static int advance(const as_grouped_matmul_args *args, span *at) {
    for (at->first += at->rows; at->group <= args->groups; at->group++) {
        int64_t end = at->group < args->groups ? as_min(args->ends[at->group], args->m) : args->m;
        if (at->first >= end) continue;
        at->rows = as_min(end - at->first, as_even_pieces(end - at->first, MOST_ROWS, 1));
        return 1;
    }
    return 0;
}

/* The groups' sizes are not known before the plan runs, so this allows for any. */
static int64_t most_bytes(const as_grouped_matmul_args *args, int64_t threads) {
    as_matmul_args part = part_of(args, 0, 0, 0), zeros = part_of(args, args->groups, 0, 0);
    int64_t most = 0;
    for (part.m = zeros.m = as_min(args->m, MOST_ROWS); part.m > 0; zeros.m = --part.m)
        most = as_max(most, as_max(as_matmul_workspace(&part, threads), as_matmul_workspace(&zeros, threads)));
    return as_round_up(most, AS_LINE);
}

/* The workspace starts with the list of the small matmuls. */
static int64_t list_bytes(const as_grouped_matmul_args *args) {
    return as_round_up((args->groups + 1 + args->m / (MOST_ROWS / 2)) * (int64_t)sizeof(span), AS_LINE);
}

int64_t as_grouped_matmul_workspace(const void *pointer, int64_t threads) {
    const as_grouped_matmul_args *args = pointer;
    if (!as_is_weight_format(args->product.b_dtype)) return -AS_UNKNOWN_FORMAT;
    return list_bytes(args) + as_max(most_bytes(args, threads), threads * most_bytes(args, 1));
}

/* A column's sum in such a GEMV does not depend on which other columns there are. */
static int goes_in_pieces(const as_matmul_args *part) { return part->products[0].b_k_stride == 1 && as_takes_gemv(part); }

typedef struct {
    const as_grouped_matmul_args *args;
    const span *spans;
    int64_t pieces, own_bytes;
} small_matmuls;

static void multiply_piece(const as_team *team, const void *context, as_task task) {
    const small_matmuls *small = context;
    span at = small->spans[task.index / small->pieces];
    as_matmul_args part = part_of(small->args, at.group, at.first, at.rows);
    as_product *product = part.products;
    as_task piece = {task.index % small->pieces, small->pieces, -1};
    if (goes_in_pieces(&part)) {
        as_range cols = as_split(piece, product->n, 16);
        if (as_is_packed(product)) product->packing.first += cols.begin * product->b_n_stride;
        else product->b = as_view_from(as_weights(product, 0), 0, cols.begin).data;
        product->n = cols.end - cols.begin, skip_results(&product->epilogue, 0, cols.begin);
    } else if (piece.index > 0) {
        return;
    }
    as_team alone = as_alone(team, small->own_bytes);
    as_matmul(&alone, &part);
}

void as_grouped_matmul(const as_team *whole, const void *pointer) {
    const as_grouped_matmul_args *args = pointer;
    span *spans = (span *)whole->workspace;
    as_team team = as_after(whole, list_bytes(args));
    int64_t count = 0, own_bytes = 0, wanted = TASKS_PER_THREAD * team.size;
    for (span at = {0}; advance(args, &at);) {
        as_matmul_args part = part_of(args, at.group, at.first, at.rows);
        if (team.size == 1 || (!goes_in_pieces(&part) && at.rows * wanted > args->m)) {
            as_matmul(&team, &part);
            continue;
        }
        spans[count++] = at, own_bytes = as_max(own_bytes, as_matmul_workspace(&part, 1));
    }
    if (!count) return;
    int64_t bytes = count * as_weight_bytes(&args->product, args->k);
    int64_t pieces = as_ceil_div(as_tasks_for(&team, count * as_ceil_div(args->product.n, 16), bytes), count);
    if (count < wanted) pieces = as_round_up(pieces, as_even_count(count, team.size));
    small_matmuls small = {args, spans, pieces, as_round_up(own_bytes, AS_LINE)};
    as_share(&team, multiply_piece, &small, count * pieces, bytes);
}
