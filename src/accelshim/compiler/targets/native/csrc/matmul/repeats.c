/* Rows that repeat are multiplied once. A row may repeat the one above it, as a prompt's padding does, or the same row
   of the batch's previous item, as beams do at their start. It must hold the same bytes in a and in every operand of
   the epilogues, so a copy of the other row's result is exactly what it would have got. */
#include <string.h>

#include "matmul/matmul.h"

enum {
    PROBES = 32,
    TASK_ROWS = 32,
    LEAST_SHARE = 16, /* sharing pays if it spares one row in this many */
};

static char *row_of(const as_matrix *x, int64_t row) {
    int64_t at = row / x->group_rows * x->group_stride + row % x->group_rows * x->row_stride;
    return as_offset(x->data, at, x->dtype);
}

static int is_comparable(const as_matrix *x) { return x->col_stride == 0 || x->col_stride == 1; }

int as_rows_may_repeat(const as_matmul_args *args) {
    int may = args->m > 1 && args->k > 0 && is_comparable(&args->a);
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        may = may && p->epilogue.out.col_stride == 1 && !(p->b_group_stride && args->a.group_rows < args->m);
        for (const as_epilogue_op *op = p->epilogue.ops; op < p->epilogue.ops + p->epilogue.count; op++)
            may = may && (!as_has_operand(op) || is_comparable(&op->operand));
    }
    return may;
}

static int same_bytes(const as_matrix *x, int64_t columns, int64_t row, int64_t other) {
    size_t bytes = (size_t)((x->col_stride ? columns : as_min(columns, 1)) * as_size_of(x->dtype));
    const char *first = row_of(x, row), *second = row_of(x, other);
    return first == second || !bytes || !memcmp(first, second, bytes);
}

static int same_input(const as_matmul_args *args, int64_t row, int64_t other) {
    return 0 <= other && other < row && same_bytes(&args->a, args->k, row, other);
}

static int same_result(const as_matmul_args *args, int64_t row, int64_t other) {
    if (!same_input(args, row, other)) return 0;
    for (const as_product *p = args->products; p < args->products + args->count; p++)
        for (const as_epilogue_op *op = p->epilogue.ops; op < p->epilogue.ops + p->epilogue.count; op++)
            if (as_has_operand(op) && !same_bytes(&op->operand, p->n, row, other)) return 0;
    return 1;
}

/* Looks at a few rows, which is all that an ordinary input pays. They are the golden ratio of all rows apart, so as not
   to fall in step with the batch's items. */
static int seems_to_repeat(const as_matmul_args *args) {
    for (uint32_t probe = 1; probe <= as_min(PROBES, args->m / 2); probe++) {
        int64_t row = (int64_t)((uint64_t)args->m * (probe * 40503 % 65536) / 65536);
        if (same_input(args, row, row - 1) || same_input(args, row, row - args->item_rows)) return 1;
    }
    return 0;
}

/* The workspace starts with each row's original, and the list of distinct rows. */
int64_t as_repeats_bytes(const as_matmul_args *args) { return as_round_up(8 * 2 * args->m, AS_LINE); }

static int64_t *originals_in(const as_team *team) { return (int64_t *)team->workspace; }

static void compare_rows(const as_team *team, const void *pointer, as_task task) {
    const as_matmul_args *args = pointer;
    for (int64_t row = task.index * TASK_ROWS; row < as_min((task.index + 1) * TASK_ROWS, args->m); row++) {
        int64_t above = row - 1, before = row - args->item_rows;
        originals_in(team)[row] = same_result(args, row, above) ? above : same_result(args, row, before) ? before : row;
    }
}

as_repeats as_find_repeats(const as_team *team, const as_matmul_args *args) {
    if (!seems_to_repeat(args)) return (as_repeats){0};
    int64_t count = 0, *originals = originals_in(team), *distinct = originals + args->m;
    as_share(team, compare_rows, args, as_ceil_div(args->m, TASK_ROWS), args->m * args->k * as_size_of(args->a.dtype));
    for (int64_t row = 0; row < args->m; row++) {
        if (originals[row] == row) distinct[count++] = row;
        else originals[row] = originals[originals[row]];
    }
    return (args->m - count) * LEAST_SHARE >= args->m ? (as_repeats){count, distinct} : (as_repeats){0};
}

static void copy_rows(const as_team *team, const void *pointer, as_task task) {
    const as_matmul_args *args = pointer;
    const int64_t *originals = originals_in(team);
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        const as_matrix *out = &p->epilogue.out;
        size_t bytes = (size_t)(p->n * as_size_of(out->dtype));
        for (int64_t row = task.index * TASK_ROWS; row < as_min((task.index + 1) * TASK_ROWS, args->m); row++)
            if (bytes && originals[row] != row) memcpy(row_of(out, row), row_of(out, originals[row]), bytes);
    }
}

void as_copy_repeats(const as_team *team, const as_matmul_args *args, const as_repeats *repeats) {
    int64_t bytes = 4 * (args->m - repeats->count) * args->products[0].n * args->count;
    as_share(team, copy_rows, args, as_ceil_div(args->m, TASK_ROWS), bytes);
}
