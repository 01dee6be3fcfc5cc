/* Chooses among the forms of matmul. */
#include "matmul.h"

enum { UPRIGHT = 1, FLIPPED = 2, THIN = 3 }; /* the variants; the first also widens bfloat16 that could be paired */
enum { MOST_FLIPPED_ROWS = 256 };

/* Whether both operands are bfloat16 that lie two by two along the depth. */
static int can_pair(const as_matmul_args *args) {
    const as_matrix *a = &args->a;
    int can = as_holds_pairs(&(as_view){a->data, a->dtype, a->row_stride, a->col_stride});
    can = can && (args->k | a->group_stride) % 2 == 0;
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        as_view weight = as_transposed(as_weights(p, 0));
        can = can && as_holds_pairs(&weight) && p->b_group_stride % 2 == 0;
    }
    return can;
}

/* The rows that one b is multiplied by. */
static int64_t rows_of(const as_matmul_args *args) {
    return args->products[0].b_group_stride ? as_min(args->m, args->a.group_rows) : args->m;
}

static int can_flip(const as_matmul_args *args) {
    int can = args->k > 0 && rows_of(args) <= MOST_FLIPPED_ROWS;
    for (const as_product *p = args->products; p < args->products + args->count; p++) can = can && p->b_k_stride == 1;
    return can;
}

/* Costs are in multiply-adds for each number of b, and fitted to timings. The upright form transposes b. The flipped
   form transposes a and the result, and has a slower loop that is slower still on less than half a panel. */
static int is_flipped(const as_matmul_args *args) {
    if (!can_flip(args) || args->variant) return can_flip(args) && args->variant == FLIPPED;
    const as_product *first = args->products;
    double transposing = 9, widening = first->b_dtype == AS_F32 ? 0 : 4, rows = (double)rows_of(args);
    double a_and_result = rows / (double)as_max(first->n, 1) + rows / (double)args->k; /* their size, over b's */
    double multiplying = 1.05 * (double)as_round_up(rows_of(args), AS_PANEL / 2);
    return multiplying + widening + a_and_result * transposing < rows + transposing;
}

/* `copy` gets the arguments with each pair described as one float, if they are paired. */
static as_blocking plan_blocks(as_matmul_args *copy, const as_matmul_args *args, const as_row_source *source,
                               int64_t threads) {
    int paired = !source && args->variant != UPRIGHT && can_pair(args);
    as_blocking plan = {.args = args, .source = source, .paired = paired};
    if (args->m == 0) return plan;
    if (plan.paired) {
        *copy = *args, plan.args = copy;
        copy->k /= 2, copy->a.dtype = AS_F32, copy->a.row_stride /= 2, copy->a.group_stride /= 2;
        for (as_product *p = copy->products; p < copy->products + copy->count; p++)
            p->b_dtype = AS_F32, p->b_n_stride /= 2, p->b_group_stride /= 2;
    }
    if (is_flipped(plan.args)) as_plan_flipped(&plan, threads);
    else as_plan_upright(&plan, threads);
    return plan;
}

int64_t as_blocked_bytes(const as_matmul_args *args, const as_row_source *source, int64_t threads) {
    as_matmul_args copy;
    as_blocking plan = plan_blocks(&copy, args, source, threads);
    return as_stages_bytes(&plan.stages, threads);
}

void as_blocked_matmul(const as_team *team, const as_matmul_args *args, const as_row_source *source) {
    as_matmul_args copy;
    as_blocking plan = plan_blocks(&copy, args, source, team->size);
    as_run_stages(team, &plan.stages);
}

/* The most rows for which the thin form is the faster. */
static int64_t thin_rows(const as_matmul_args *args) {
    return args->products[0].b_k_stride != 1 ? 8 : can_pair(args) ? 12 : 24;
}

static int is_thin(const as_matmul_args *args) {
    return as_thin_suits(args) && (args->variant == THIN || (!args->variant && args->m <= thin_rows(args)));
}

int64_t as_matmul_variants(const void *pointer) {
    const as_matmul_args *args = pointer;
    if (args->m <= 4) return 0;
    return as_thin_suits(args) ? THIN : can_flip(args) ? FLIPPED : can_pair(args) ? UPRIGHT : 0;
}

int64_t as_matmul_workspace(const void *args, int64_t threads) {
    return is_thin(args) ? as_thin_bytes(args, threads) : as_blocked_bytes(args, 0, threads);
}

void as_matmul(const as_team *team, const void *args) {
    if (is_thin(args)) as_thin_matmul(team, args);
    else as_blocked_matmul(team, args, 0);
}
