/* What convolution and the two forms of matmul know of each other. */
#ifndef AS_MATMUL_H
#define AS_MATMUL_H

#include "multiply.h"

#pragma GCC visibility push(hidden)

/* Rows of `a` that exist only when asked for: `write` puts `rows` of them, `row_step` floats apart, in `to`. */
typedef struct {
    void (*write)(const void *context, float *to, int64_t row_step, int64_t row, int64_t rows);
    const void *context;
} as_row_source;

/* The form for many rows. With a source, args->a is not looked at. */
int64_t as_blocked_bytes(const as_matmul_args *args, const as_row_source *source, int64_t threads);
void as_blocked_matmul(const as_team *team, const as_matmul_args *args, const as_row_source *source);

/* The form for a few rows, which is bound by reading b. */
int as_thin_suits(const as_matmul_args *args);
int64_t as_thin_bytes(const as_matmul_args *args, int64_t threads);
void as_thin_matmul(const as_team *team, const as_matmul_args *args);

AS_INLINE as_view as_weights(const as_product *product, int64_t group) {
    return (as_view){as_offset(product->b, group * product->b_group_stride, product->b_dtype), product->b_dtype,
                     product->b_k_stride, product->b_n_stride};
}

#pragma GCC visibility pop

#endif
