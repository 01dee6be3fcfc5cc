/* Moves rectangles between tensors of any type and strides, and dense rows of the type that they are computed in. */
#include <string.h>

#include "loops/loop.h"
#include "packed/bytes.h"

#define EACH_ELEMENT(statement)                                                                                        \
    for (int64_t r = 0; r < p.rows; r++)                                                                               \
        for (int64_t j = first; j < p.columns; j++) {                                                                  \
            int64_t there = r * p.row_stride + j * p.column_stride, here = r * pitch + j;                              \
            statement;                                                                                                 \
        }                                                                                                              \
    break
#define READ(staged_type, type) EACH_ELEMENT(((staged_type *)staged)[here] = ((const type *)p.data)[there])
#define WRITE(staged_type, type) EACH_ELEMENT(((type *)p.data)[there] = (type)((const staged_type *)staged)[here])

/* Columns from `first` on, an element at a time. */
static void read_elements(as_patch p, int64_t first, char *staged, int64_t pitch) {
    switch (p.dtype) {
    case AS_F32: READ(float, float);
    case AS_BF16:
    case AS_F16: EACH_ELEMENT(((float *)staged)[here] = as_get(p.data, there, p.dtype));
    case AS_BOOL: EACH_ELEMENT(((float *)staged)[here] = p.data[there] != 0);
    case AS_F64: READ(double, double);
    case AS_I64: READ(int64_t, int64_t);
    case AS_I32: READ(int64_t, int32_t);
    case AS_I16: READ(int64_t, int16_t);
    case AS_I8: READ(int64_t, int8_t);
    case AS_U8: READ(int64_t, uint8_t);
    case AS_COUNTER: EACH_ELEMENT(((int64_t *)staged)[here] = (intptr_t)p.data + there);
    }
}

static void write_elements(as_patch p, int64_t first, const char *staged, int64_t pitch) {
    switch (p.dtype) {
    case AS_F32: WRITE(float, float);
    case AS_BF16:
    case AS_F16: EACH_ELEMENT(as_put(p.data, there, p.dtype, ((const float *)staged)[here]));
    case AS_BOOL: EACH_ELEMENT(p.data[there] = ((const float *)staged)[here] != 0);
    case AS_F64: WRITE(double, double);
    case AS_I64: WRITE(int64_t, int64_t);
    case AS_I32: WRITE(int64_t, int32_t);
    case AS_I16: WRITE(int64_t, int16_t);
    case AS_I8:
    case AS_U8: WRITE(int64_t, uint8_t);
    }
}

/* The next two take the first `columns` of a float patch, a multiple of AS_LANES, in either direction. */

static void move_rows(as_patch p, int64_t columns, float *staged, int64_t pitch, int writing) {
    for (int64_t r = 0; r < p.rows; r++, staged += pitch)
        if (writing)
            for (int64_t j = 0; j < columns; j += AS_LANES)
                as_write(p.data, r * p.row_stride + j, p.dtype, as_load(staged + j));
        else
            for (int64_t j = 0; j < columns; j += AS_LANES)
                as_store(staged + j, as_read(p.data, r * p.row_stride + j, p.dtype));
}

/* The patch is contiguous down its columns. If its rows are no multiple of AS_LANES, the last squares overlap. */
AS_INLINE void move_squares(as_patch p, int64_t dtype, int64_t columns, float *staged, int64_t pitch, int writing) {
    for (int64_t j = 0; j < columns; j += AS_LANES)
        for (int64_t next = 0; next < p.rows; next += AS_LANES) {
            int64_t r = as_min(next, p.rows - AS_LANES);
            as_vec v[AS_LANES];
            AS_UNROLL for (int i = 0; i < AS_LANES; i++)
                v[i] = writing ? as_load(staged + (r + i) * pitch + j) : as_read(p.data, (j + i) * p.column_stride + r, dtype);
            as_transpose(v);
            AS_UNROLL for (int i = 0; i < AS_LANES; i++)
                if (writing) as_write(p.data, (j + i) * p.column_stride + r, dtype, v[i]);
                else as_store(staged + (r + i) * pitch + j, v[i]);
        }
}

typedef int8_t chars __attribute__((vector_size(AS_LANES), aligned(1), may_alias));

static void read_bools(as_patch p, int64_t columns, float *staged, int64_t pitch) {
    for (int64_t r = 0; r < p.rows; r++, staged += pitch)
        for (int64_t j = 0; j < columns; j += AS_LANES) {
            as_ivec truth = __builtin_convertvector(*(const chars *)(p.data + r * p.row_stride + j) != 0, as_ivec);
            as_store(staged + j, (as_vec)(truth & (as_ivec)as_splat(1)));
        }
}

/* Returns how many columns it has moved. */
AS_INLINE int64_t move_vectors(as_patch p, char *staged, int64_t pitch, int writing) {
    int64_t columns = p.columns / AS_LANES * AS_LANES, bytes = as_element_bytes(p.dtype);
    if (p.column_stride == 1 && p.columns >= AS_LANES && (p.dtype == AS_F32 || p.dtype == AS_F64 || p.dtype == AS_I64)) {
        for (int64_t r = 0; r < p.rows; r++) {
            char *there = p.data + r * p.row_stride * bytes, *here = staged + r * pitch * bytes;
            as_copy_row(writing ? there : here, writing ? here : there, p.columns * bytes);
        }
        return p.columns;
    }
    if (p.dtype == AS_BOOL && p.column_stride == 1 && !writing) {
        read_bools(p, columns, (float *)staged, pitch);
        return columns;
    }
    if (p.dtype > AS_F16) return 0;
    if (p.column_stride == 1) move_rows(p, columns, (float *)staged, pitch, writing);
    else if (p.row_stride != 1 || p.rows < AS_LANES) return 0;
    else if (p.dtype == AS_F32) move_squares(p, AS_F32, columns, (float *)staged, pitch, writing);
    else if (p.dtype == AS_BF16) move_squares(p, AS_BF16, columns, (float *)staged, pitch, writing);
    else return 0;
    return columns;
}

void as_stage_in(const as_patch *patch, char *staged, int64_t pitch) {
    int64_t done = move_vectors(*patch, staged, pitch, 0);
    if (done < patch->columns) read_elements(*patch, done, staged, pitch);
}

void as_stage_bytes(const as_patch *patch, float *staged, int64_t pitch) {
    as_patch p = *patch;
    int64_t first = p.column_stride == 1 ? p.columns / AS_LANES * AS_LANES : 0;
    int32_t mask = p.dtype == AS_U8 ? 255 : -1;
    for (int64_t r = 0; r < p.rows; r++)
        for (int64_t j = 0; j < first; j += AS_LANES) {
            as_ivec codes = as_widen_bytes(p.data + r * p.row_stride + j) & mask;
            as_store(staged + r * pitch + j, __builtin_convertvector(codes, as_vec));
        }
    switch (p.dtype) {
    case AS_I8: READ(float, int8_t);
    case AS_U8: READ(float, uint8_t);
    }
}

void as_stage_out(const as_patch *patch, const char *staged, int64_t pitch) {
    int64_t done = move_vectors(*patch, (char *)staged, pitch, 1);
    if (done < patch->columns) write_elements(*patch, done, staged, pitch);
}
