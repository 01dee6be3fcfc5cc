/* A batch whose items are all the same, as the beams of a search are at its start, is multiplied once. */
#include <string.h>

#include "matmul/matmul.h"

static char *row_of(const as_matrix *x, int64_t row) {
    int64_t at = row / x->group_rows * x->group_stride + row % x->group_rows * x->row_stride;
    return (char *)x->data + at * as_size_of(x->dtype);
}

/* Compares bytes, and stops at the first that differs, so that an ordinary batch costs next to nothing. */
static int repeats(const as_matmul_args *args, const as_matrix *x, int64_t columns) {
    if (x->col_stride != 0 && x->col_stride != 1) return 0;
    size_t bytes = (size_t)((x->col_stride ? columns : as_min(columns, 1)) * as_size_of(x->dtype));
    for (int64_t last = args->item_rows - 1; last >= 0; last--) /* prompts often start alike, and seldom end so */
        for (int64_t row = last + args->item_rows; row < args->m; row += args->item_rows) {
            const char *first = row_of(x, last), *other = row_of(x, row);
            if (first != other && memcmp(first, other, bytes)) return 0;
        }
    return 1;
}

int as_items_repeat(const as_team *team, const as_matmul_args *args) {
    if (!repeats(args, &args->a, args->k)) return 0;
    int all = 1;
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        all = all && p->epilogue.out.col_stride == 1;
        for (const as_epilogue_op *op = p->epilogue.ops; op < p->epilogue.ops + p->epilogue.count; op++)
            if (op->kind == AS_ADD || op->kind == AS_MUL) all = all && repeats(args, &op->operand, p->n);
    }
    as_barrier(team); /* an output may lie over an operand, and every thread must come to the same answer */
    return all;
}

void as_copy_first_item(const as_team *team, const as_matmul_args *args) {
    int64_t rows = args->item_rows, from = rows * team->id / team->size, to = rows * (team->id + 1) / team->size;
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        const as_matrix *out = &p->epilogue.out;
        for (int64_t first = from; first < to; first++)
            for (int64_t row = first + rows; row < args->m; row += rows)
                memcpy(row_of(out, row), row_of(out, first), (size_t)(p->n * as_size_of(out->dtype)));
    }
}
