/* Chooses among GEMM, transposed GEMM and GEMV, unless the plan asks for integers. */
#include "matmul/matmul.h"

enum { GEMM = 1, TRANSPOSED = 2, GEMV = 3 }; /* the variants; GEMM never uses the bfloat16 dot product */
enum { MOST_TRANSPOSED_ROWS = 256 };

/* Whether both operands are bfloat16 that lie two by two along the depth. A packed b can be unpacked so. */
static int can_pair(const as_matmul_args *args) {
    const as_matrix *a = &args->a;
    int can = as_holds_pairs(&(as_view){a->data, a->dtype, a->row_stride, a->col_stride});
    can = can && (args->k | a->group_stride) % 2 == 0;
    for (const as_product *p = args->products; p < args->products + args->count; p++) {
        if (as_is_packed(p)) continue;
        as_view weight = as_transposed(as_weights(p, 0));
        can = can && as_holds_pairs(&weight) && p->b_group_stride % 2 == 0;
    }
    return can;
}

/* The rows that one b is multiplied by. */
static int64_t rows_of(const as_matmul_args *args) {
    return args->products[0].b_group_stride ? as_min(args->m, args->a.group_rows) : args->m;
}

static int can_transpose(const as_matmul_args *args) {
    int can = args->k > 0 && rows_of(args) <= MOST_TRANSPOSED_ROWS;
    for (const as_product *p = args->products; p < args->products + args->count; p++) can = can && p->b_k_stride == 1;
    return can;
}

/* Costs are in multiply-adds for each number of b, and fitted to timings. Plain GEMM transposes b. The transposed
   one transposes a and the result, and has a slower loop that is slower still on less than half a panel. */
static int is_transposed(const as_matmul_args *args) {
    if (!can_transpose(args) || args->variant) return can_transpose(args) && args->variant == TRANSPOSED;
    const as_product *first = args->products;
    double transposing = 9, rows = (double)rows_of(args);
    double widening = first->b_dtype == AS_F32 || as_is_packed(first) ? 0 : 4; /* both forms have to unpack */
    double a_and_result = rows / (double)as_max(first->n, 1) + rows / (double)args->k; /* their size, over b's */
    /* It reads float32 weights in place. With AVX2 that is slower where their rows lie whole pages apart. */
    int pages_apart = AS_LANES == 8 && first->b_dtype == AS_F32 && first->b_n_stride % 1024 == 0;
    double multiplying = (pages_apart ? 1.2 : 1.05) * (double)as_round_up(rows_of(args), AS_NR / 2);
    return multiplying + widening + a_and_result * transposing < rows + transposing;
}

/* `copy` gets the arguments with each pair described as one float, if they are paired. */
static as_blocking plan_blocks(as_matmul_args *copy, const as_matmul_args *args, const as_row_source *source,
                               int skips_rows, int64_t threads) {
    int paired = !source && !args->integers.multiply && args->variant != GEMM && can_pair(args);
    as_blocking plan = {.args = args, .source = source, .paired = paired, .skips_rows = skips_rows};
    if (args->m == 0) return plan;
    if (plan.paired) {
        *copy = *args, plan.args = copy;
        copy->k /= 2, copy->a.dtype = AS_F32, copy->a.row_stride /= 2, copy->a.group_stride /= 2;
        for (as_product *p = copy->products; p < copy->products + copy->count; p++)
            if (!as_is_packed(p)) p->b_dtype = AS_F32, p->b_n_stride /= 2, p->b_group_stride /= 2;
    }
    if (args->integers.multiply) as_plan_int8(&plan, threads);
    else if (is_transposed(plan.args)) as_plan_transposed(&plan, threads);
    else as_plan_gemm(&plan, threads);
    plan.shares_b &= !skips_rows;
    return plan;
}

int64_t as_gemm_bytes(const as_matmul_args *args, const as_row_source *source, int64_t threads) {
    as_matmul_args copy;
    as_blocking plan = plan_blocks(&copy, args, source, 0, threads);
    return as_partial_bytes(&plan) + as_shared_b_bytes(&plan) + as_stages_bytes(&plan.stages, threads);
}

void as_gemm(const as_team *team, const as_matmul_args *args, const as_row_source *source) {
    as_matmul_args copy;
    as_blocking plan = plan_blocks(&copy, args, source, 0, team->size);
    plan.partials = (float *)team->workspace, plan.panels = (float *)(team->workspace + as_partial_bytes(&plan));
    as_team rest = as_after(team, as_partial_bytes(&plan) + as_shared_b_bytes(&plan));
    if (plan.shares_b) as_pack_shared_b(team, &plan);
    as_run_stages(&rest, &plan.stages);
    if (plan.is_thin) as_add_partials(team, &plan);
}

/* The most rows for which GEMV is the faster. */
static int64_t gemv_rows(const as_matmul_args *args) {
    if (as_is_packed(args->products)) return args->products[0].packing.dot_rows;
    return args->products[0].b_k_stride != 1 ? 8 : can_pair(args) ? 12 : 24;
}

int as_takes_gemv(const as_matmul_args *args) {
    return as_gemv_suits(args) && (args->variant == GEMV || (!args->variant && args->m <= gemv_rows(args)));
}

/* How many rows will be distinct is not known before the plan runs, so this allows for any number. */
static int64_t distinct_bytes(const as_matmul_args *args, int64_t threads) {
    as_matmul_args copy;
    int64_t most = 0;
    for (as_stages stages = plan_blocks(&copy, args, 0, 1, threads).stages; stages.blocks > 0; stages.blocks--)
        most = as_max(most, as_stages_bytes(&stages, threads));
    return most;
}

/* The form and the slices are those for all the rows, so no bit of a result depends on which rows repeat. */
static void multiply_distinct(const as_team *team, const as_matmul_args *args, const as_repeats *repeats) {
    as_matmul_args copy;
    as_blocking plan = plan_blocks(&copy, args, 0, 1, team->size);
    as_keep_rows(&plan, repeats->distinct, repeats->count);
    as_run_stages(team, &plan.stages);
}

int64_t as_matmul_workspace(const void *pointer, int64_t threads) {
    const as_matmul_args *args = pointer;
    for (const as_product *p = args->products; p < args->products + args->count; p++)
        if (!as_is_weight_format(p->b_dtype)) return -AS_UNKNOWN_FORMAT;
    if (as_takes_gemv(args)) return as_gemv_bytes(args, threads);
    int64_t bytes = as_gemm_bytes(args, 0, threads);
    return as_rows_may_repeat(args) ? as_repeats_bytes(args) + as_max(bytes, distinct_bytes(args, threads)) : bytes;
}

static void gemm_with_repeats(const as_team *team, const as_matmul_args *args) {
    as_repeats repeats = as_find_repeats(team, args);
    as_team after_lists = as_after(team, as_repeats_bytes(args));
    if (!repeats.count) {
        as_gemm(&after_lists, args, 0);
        return;
    }
    multiply_distinct(&after_lists, args, &repeats);
    as_copy_repeats(team, args, &repeats);
}

void as_matmul(const as_team *team, const void *args) {
    if (as_takes_gemv(args)) as_gemv(team, args); /* it is bound by reading b, and would gain nothing from repeats */
    else if (as_rows_may_repeat(args)) gemm_with_repeats(team, args);
    else as_gemm(team, args, 0);
}
