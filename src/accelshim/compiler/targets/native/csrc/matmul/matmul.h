/* What GEMM, GEMV and convolution share. */
#pragma once

#include "matmul/microkernel.h"
#include "packed/packed.h"
#include "team/stages.h"

#pragma GCC visibility push(hidden)

/* Rows of `a` that are made on demand, as by im2col: `write` puts `rows` of them, `row_step` floats apart, in `to`. It
   may spill a vector past the end of each. */
typedef struct {
    void (*write)(const void *context, float *to, int64_t row_step, int64_t row, int64_t rows);
    const void *context;
} as_row_source;

/* GEMM, plain or transposed. With a source, args->a is not looked at. */
int64_t as_gemm_bytes(const as_matmul_args *args, const as_row_source *source, int64_t threads);
void as_gemm(const as_team *team, const as_matmul_args *args, const as_row_source *source);

/* How a GEMM is blocked: a's rows into blocks, each product's columns into tasks, the depth into slices. */
typedef struct {
    as_stages stages;
    const as_matmul_args *args;
    const as_row_source *source;
    int64_t paired;
    int64_t skips_rows;      /* whether the plan allows for `distinct` */
    const int64_t *distinct; /* if not null, only these rows are multiplied, and the plan's rows count through them */
    int64_t row_grain;
    int64_t group_rows, block_rows, blocks_per_group; /* no block crosses into a group with another b */
    int64_t wide_cols, wide_tasks, narrow_cols;       /* the last tasks are narrow, so that threads finish together */
    int64_t slice_depth;
    int64_t is_thin;      /* whether a task takes one slice of the depth, and leaves its sums in `partials` */
    int64_t shares_b;     /* whether the team packs b once, into `panels`, for blocks that are small for its sake */
    float *partials, *panels;
} as_blocking;

typedef struct {
    int64_t group, row, rows;
} as_row_block;

/* A task's columns of a product, and its part of the depth. */
typedef struct {
    const as_product *product;
    int64_t col, cols;
    as_range depth;
} as_column_block;

/* Each GEMM's bounds on the blocking. A block's rows are a multiple of `row_grain`, and `wide_cols` of
   `narrow_cols`. */
typedef struct {
    int64_t most_rows, row_grain, wide_cols, narrow_cols, most_depth;
} as_block_limits;

void as_cut_blocks(as_blocking *plan, as_block_limits limits, int64_t threads);
as_row_block as_rows_of(const as_blocking *plan, int64_t block);
as_column_block as_columns_of(const as_blocking *plan, int64_t task);

/* Where a product's columns start among those of all products, each rounded up to whole panels. */
int64_t as_first_column(const as_blocking *plan, const as_product *product);

/* For too few rows and columns to occupy the team: makes each slice of the depth a task. The slices' sums are then
   added in the order in which one task would have added them, so no bit changes. */
void as_split_if_thin(as_blocking *plan, int64_t threads);
int64_t as_partial_bytes(const as_blocking *plan);
void as_add_partials(const as_team *team, const as_blocking *plan);

/* For a plan that `shares_b`. */
int64_t as_shared_b_bytes(const as_blocking *plan);
void as_pack_shared_b(const as_team *team, const as_blocking *plan);

/* Narrows a plan that `skips_rows` to `count` of them. Its blocks get no larger and no more, and its slices stay. */
void as_keep_rows(as_blocking *plan, const int64_t *distinct, int64_t count);

/* The row of a and of the output that a plan's row stands for. Shortens *rows to as many as follow it there. */
AS_INLINE int64_t as_true_row(const as_blocking *plan, int64_t row, int64_t *rows) {
    if (!plan->distinct) return row;
    int64_t first = plan->distinct[row], run = 1;
    while (run < *rows && plan->distinct[row + run] == first + run) run++;
    *rows = run;
    return first;
}

/* Runs the epilogue on a tile of sums, which starts at a plan's `row`; and fetches what that will touch. */
void as_finish_rows(const as_blocking *plan, as_column_block columns, float *tile, int64_t row_step, int64_t row,
                    int64_t rows);
void as_prefetch_finish(const as_blocking *plan, as_lookahead *ahead, as_column_block columns, int64_t row,
                        int64_t rows);

/* Some of a's rows: where they are, or copied to `staging` if they come from a source or are unevenly spaced. */
as_view as_view_rows(const as_blocking *plan, float *staging, int64_t row, int64_t rows);
int64_t as_staging_floats(const as_blocking *plan, int64_t rows);

/* Each completes a plan that has its arguments. */
void as_plan_gemm(as_blocking *plan, int64_t threads), as_plan_transposed(as_blocking *plan, int64_t threads);
void as_plan_int8(as_blocking *plan, int64_t threads);

/* GEMV, for a few rows, which is bound by reading b. */
int as_gemv_suits(const as_matmul_args *args);
int as_takes_gemv(const as_matmul_args *args);
int64_t as_gemv_bytes(const as_matmul_args *args, int64_t threads);
void as_gemv(const as_team *team, const as_matmul_args *args);

/* The `count` rows that must be multiplied, in order. */
typedef struct {
    int64_t count;
    const int64_t *distinct;
} as_repeats;

/* Whether the layouts let rows be compared and copied, and how much of the workspace's start that takes. */
int as_rows_may_repeat(const as_matmul_args *args);
int64_t as_repeats_bytes(const as_matmul_args *args);

/* The count is 0 if too few rows repeat. The copy needs the lists that the search has left in the workspace. */
as_repeats as_find_repeats(const as_team *team, const as_matmul_args *args);
void as_copy_repeats(const as_team *team, const as_matmul_args *args, const as_repeats *repeats);

AS_INLINE int as_is_packed(const as_product *product) { return product->b_dtype == AS_PACKED; }

AS_INLINE int64_t as_weight_bytes(const as_product *product, int64_t k) {
    if (!as_is_packed(product)) return k * product->n * as_size_of(product->b_dtype);
    return k * product->n / product->packing.block_values * product->packing.block_bytes;
}

/* Of a b that is not packed. */
AS_INLINE as_view as_weights(const as_product *product, int64_t group) {
    return (as_view){as_offset(product->b, group * product->b_group_stride, product->b_dtype), product->b_dtype,
                     product->b_k_stride, product->b_n_stride};
}

/* A task's part of b from depth `start` on. */
AS_INLINE as_view as_weights_at(as_row_block span, as_column_block columns, int64_t start) {
    return as_view_from(as_weights(columns.product, span.group), start, columns.col);
}

/* The same of a packed b, whose columns are the packed rows. Where the plan is paired, its depths count pairs. */
AS_INLINE as_packed_rows as_packed_at(const as_blocking *plan, as_row_block span, as_column_block columns,
                                      int64_t start) {
    const as_product *p = columns.product;
    int64_t first = p->packing.first + span.group * p->b_group_stride + columns.col * p->b_n_stride;
    int64_t depth = as_min(plan->slice_depth, plan->args->k - start), together = plan->paired ? 2 : 1;
    return (as_packed_rows){p->b, &p->packing, first + start * together, p->b_n_stride, columns.cols, depth * together};
}

void as_prefetch_weights(const as_blocking *plan, as_lookahead *ahead, as_row_block span, as_column_block columns,
                         int64_t start);

#pragma GCC visibility pop
