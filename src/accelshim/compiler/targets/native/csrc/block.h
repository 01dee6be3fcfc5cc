/* Moves rectangles between tensors of any type and strides and the kernels' own float buffers. */
#pragma once

#include "access.h"

#pragma GCC visibility push(hidden)

typedef struct {
    void *data;
    int64_t dtype, row_stride, col_stride;
} as_view;

AS_INLINE void *as_offset(const void *p, int64_t elements, int64_t dtype) {
    return (char *)p + elements * as_size_of(dtype);
}

/* The part of the view from (row, col) on. */
AS_INLINE as_view as_view_from(as_view view, int64_t row, int64_t col) {
    view.data = as_offset(view.data, row * view.row_stride + col * view.col_stride, view.dtype);
    return view;
}

AS_INLINE as_view as_transposed(as_view view) {
    return (as_view){view.data, view.dtype, view.col_stride, view.row_stride};
}

/* The matrix from (row, col) on. Shortens *rows to what the view covers, which ends with the row's group. */
AS_INLINE as_view as_matrix_from(const as_matrix *matrix, int64_t row, int64_t col, int64_t *rows) {
    int64_t group = row / matrix->group_rows, inside = row % matrix->group_rows;
    if (matrix->group_stride != matrix->group_rows * matrix->row_stride)
        *rows = as_min(*rows, matrix->group_rows - inside);
    as_view view = {as_offset(matrix->data, group * matrix->group_stride, matrix->dtype), matrix->dtype,
                    matrix->row_stride, matrix->col_stride};
    return as_view_from(view, inside, col);
}

/* The sums of four vectors' lanes, in the first four lanes. */
AS_INLINE as_vec as_sum_four(as_vec v[4]) {
    as_transpose_quads(v);
    as_vec x = (v[0] + v[1]) + (v[2] + v[3]);
    if (AS_LANES > 8) x += AS_SHUFFLE(x, x, AS_FLIP_8);
    if (AS_LANES > 4) x += AS_SHUFFLE(x, x, AS_FLIP_4);
    return x;
}

/* Vector j of row i goes to to[i * row_step + j * vector_step]. A row's last vector is filled up with zeros. */
void as_read_spread(float *to, int64_t row_step, int64_t vector_step, const as_view *from, int64_t rows, int64_t cols);

AS_INLINE void as_read_block(float *to, int64_t row_step, const as_view *from, int64_t rows, int64_t cols) {
    as_read_spread(to, row_step, AS_LANES, from, rows, cols);
}

/* Rows `row` to `row + rows` of a matrix as floats, each filled up to a whole vector. */
void as_read_matrix(float *to, int64_t row_step, const as_matrix *from, int64_t row, int64_t rows, int64_t cols);

/* Row i comes from from[i * row_step], and may be read to the end of its last vector. */
void as_write_block(const as_view *to, const float *from, int64_t row_step, int64_t rows, int64_t cols);

void as_zero_block(float *to, int64_t row_step, int64_t rows, int64_t cols);

AS_INLINE int as_has_operand(const as_epilogue_op *op) { return op->kind == AS_ADD || op->kind == AS_MUL; }

/* Applies the epilogue to `tile`, which it overwrites, and stores it from (row, col) of the output on. */
void as_run_epilogue(const as_epilogue *epilogue, float *tile, int64_t row_step, int64_t row, int64_t col, int64_t rows,
               int64_t cols);

#pragma GCC visibility pop
