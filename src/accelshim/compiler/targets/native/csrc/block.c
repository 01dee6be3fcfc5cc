#include "block.h"

AS_INLINE void read_rows(float *to, int64_t row_step, int64_t vector_step, const void *from, int64_t stride,
                         int64_t rows, int64_t vectors, int64_t dtype) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < vectors; j++)
            as_store(to + i * row_step + j * vector_step, as_read(from, i * stride + j * AS_LANES, dtype));
}

/* One vector's worth of columns, each of them dense. `rows` is a multiple of AS_LANES. */
AS_INLINE void read_columns(float *to, int64_t row_step, const void *from, int64_t stride, int64_t rows,
                            int64_t dtype) {
    for (int64_t i = 0; i < rows; i += AS_LANES) {
        as_vec v[AS_LANES];
        AS_UNROLL for (int j = 0; j < AS_LANES; j++) v[j] = as_read(from, j * stride + i, dtype);
        as_transpose(v);
        AS_UNROLL for (int j = 0; j < AS_LANES; j++) as_store(to, v[j]), to += row_step;
    }
}

AS_OUTLINE void transpose(as_vec v[AS_LANES]) { as_transpose(v); }

static void read_transposed(float *to, int64_t row_step, const as_view *from, int64_t rows, int64_t cols) {
    int64_t stride = from->col_stride, whole = cols == AS_LANES ? rows / AS_LANES * AS_LANES : 0;
    AS_WITH_DTYPE(from->dtype, read_columns, to, row_step, from->data, stride, whole);
    for (int64_t next = whole; next < rows; next += AS_LANES) {
        int64_t i = as_max(0, as_min(next, rows - AS_LANES)); /* a last square overlaps the one before it */
        as_vec v[AS_LANES];
        for (int64_t j = 0; j < AS_LANES; j++)
            v[j] = j < cols ? as_read_part(from->data, j * stride + i, rows - i, from->dtype) : (as_vec){0};
        transpose(v);
        for (int64_t j = 0; j < as_min(AS_LANES, rows - i); j++) as_store(to + (i + j) * row_step, v[j]);
    }
}

void as_read_spread(float *to, int64_t row_step, int64_t vector_step, const as_view *from, int64_t rows, int64_t cols) {
    int64_t done = 0, stride = from->row_stride;
    if (from->col_stride == 1) {
        done = cols / AS_LANES;
        AS_WITH_DTYPE(from->dtype, read_rows, to, row_step, vector_step, from->data, stride, rows, done);
    }
    for (int64_t j = done; j * AS_LANES < cols; j++) {
        as_view part = as_view_from(*from, 0, j * AS_LANES);
        int64_t count = as_min(AS_LANES, cols - j * AS_LANES);
        float *column = to + j * vector_step;
        if (stride == 1 && rows > 1) {
            read_transposed(column, row_step, &part, rows, count);
        } else if (part.col_stride == 0) {
            as_ivec inside = as_lane_index() < (int32_t)count;
            for (int64_t i = 0; i < rows; i++)
                as_store(column + i * row_step,
                         as_select(inside, as_splat(as_get(part.data, i * stride, part.dtype)), (as_vec){0}));
        } else {
            for (int64_t i = 0; i < rows; i++)
                as_store(column + i * row_step, as_gather(part.data, i * stride, part.col_stride, count, part.dtype));
        }
    }
}

void as_read_matrix(float *to, int64_t row_step, const as_matrix *from, int64_t row, int64_t rows, int64_t cols) {
    for (int64_t done = 0, count; done < rows; done += count) {
        count = rows - done;
        as_view view = as_matrix_from(from, row + done, 0, &count);
        as_read_block(to + done * row_step, row_step, &view, count, cols);
    }
}

AS_INLINE void write_rows(void *to, int64_t stride, const float *from, int64_t row_step, int64_t rows, int64_t cols,
                          int64_t dtype) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j += AS_LANES)
            as_write_part(to, i * stride + j, cols - j, dtype, as_load(from + i * row_step + j));
}

static void write_transposed(const as_view *to, const float *from, int64_t row_step, int64_t rows, int64_t cols) {
    for (int64_t col = 0; col < cols; col += AS_LANES)
        for (int64_t row = 0; row < rows; row += AS_LANES) {
            as_vec v[AS_LANES];
            if (to->dtype == AS_F32 && row + AS_LANES <= rows && col + AS_LANES <= cols) {
                read_columns((float *)to->data + col * to->col_stride + row, to->col_stride,
                             from + row * row_step + col, row_step, AS_LANES, AS_F32);
                continue;
            }
            for (int64_t i = 0; i < AS_LANES; i++) v[i] = as_load(from + as_min(row + i, rows - 1) * row_step + col);
            transpose(v);
            AS_WITH_DTYPE(to->dtype, write_rows, as_view_from(*to, row, col).data, to->col_stride, (float *)v, AS_LANES,
                          as_min(AS_LANES, cols - col), as_min(AS_LANES, rows - row));
        }
}

void as_write_block(const as_view *to, const float *from, int64_t row_step, int64_t rows, int64_t cols) {
    if (to->col_stride == 1) {
        AS_WITH_DTYPE(to->dtype, write_rows, to->data, to->row_stride, from, row_step, rows, cols);
    } else if (to->row_stride == 1 && rows > 1) {
        write_transposed(to, from, row_step, rows, cols);
    } else {
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < cols; j += AS_LANES)
                as_scatter(to->data, i * to->row_stride + j * to->col_stride, to->col_stride,
                           as_min(AS_LANES, cols - j), to->dtype, as_load(from + i * row_step + j));
    }
}

void as_zero_block(float *to, int64_t row_step, int64_t rows, int64_t cols) {
    for (int64_t j = 0; j < cols; j += AS_LANES)
        for (int64_t i = 0; i < rows; i++) as_store(to + i * row_step + j, (as_vec){0});
}
