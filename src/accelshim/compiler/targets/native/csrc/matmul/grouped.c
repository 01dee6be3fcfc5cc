/* Grouped matmul, for a mixture of experts: a matmul for each group that has rows. No other weights are read. */
#include "matmul/matmul.h"

#include "team/team.h"

enum { MOST_ROWS = 528 }; /* of one matmul; a GEMM reads its weights again after this many anyway */

static void skip_rows(as_matrix *matrix, int64_t rows) {
    matrix->data = as_offset(matrix->data, rows * matrix->row_stride, matrix->dtype);
}

/* The matmul of some rows by one group's b. Past the last group the depth is 0, which gives zeros. */
static as_matmul_args part_of(const as_grouped_matmul_args *args, int64_t group, int64_t first, int64_t rows) {
    as_matmul_args part = {rows, group < args->groups ? args->k : 0, 0, 0, {0}, args->a, 1, {args->product}};
    as_product *product = part.products;
    if (as_is_packed(product)) product->packing.first += group * product->b_group_stride;
    else if (group < args->groups) product->b = as_weights(product, group).data;
    product->b_group_stride = 0;
    skip_rows(&part.a, first), skip_rows(&product->epilogue.out, first);
    for (as_epilogue_op *op = product->epilogue.ops; op < product->epilogue.ops + product->epilogue.count; op++)
        if (as_has_operand(op)) skip_rows(&op->operand, first);
    return part;
}

/* The groups' sizes are not known before the plan runs, so this allows for any. */
int64_t as_grouped_matmul_workspace(const void *pointer, int64_t threads) {
    const as_grouped_matmul_args *args = pointer;
    if (!as_is_weight_format(args->product.b_dtype)) return -AS_UNKNOWN_FORMAT;
    as_matmul_args part = part_of(args, 0, 0, 0), zeros = part_of(args, args->groups, 0, 0);
    int64_t most = 0;
    for (part.m = zeros.m = as_min(args->m, MOST_ROWS); part.m > 0; zeros.m = --part.m)
        most = as_max(most, as_max(as_matmul_workspace(&part, threads), as_matmul_workspace(&zeros, threads)));
    return most;
}

void as_grouped_matmul(const as_team *team, const void *pointer) {
    const as_grouped_matmul_args *args = pointer;
    for (int64_t group = 0, first = 0; group <= args->groups; group++) {
        int64_t end = group < args->groups ? as_min(args->ends[group], args->m) : args->m;
        for (int64_t rows; first < end; first += rows) {
            rows = as_min(end - first, as_even_pieces(end - first, MOST_ROWS, 1));
            as_matmul_args part = part_of(args, group, first, rows);
            if (first) as_barrier(team); /* the workspace and the task counter are used again */
            as_matmul(team, &part);
        }
    }
}
