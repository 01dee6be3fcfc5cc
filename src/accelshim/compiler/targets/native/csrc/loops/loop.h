/* What the loop driver hands to a generated function.

   A generated function knows an expression and nothing else: no sizes, strides or storage types. The driver walks the
   tensors in tiles and stages through the first-level cache whatever is not already rows of whole vectors. That keeps
   generated code small, and the same for every layer and shape. */
#pragma once

#include "access.h"

enum { AS_MAX_OPERANDS = 48, AS_MAX_RANK = 64 };

/* Reads `count` floats and writes as many, to other memory. */
typedef void as_row_op(float *out, const float *x, int64_t count, float eps);
typedef struct {
    as_row_op *layer_norm, *rms_norm, *softmax, *rotate_halves, *rotate_pairs;
} as_row_ops;

/* Row r of operand i starts at data[i] + r * steps[i] and has `padded` elements of its kind, or one if the operand is
   the same along a row. Operand 0 is the result. */
typedef struct as_tile {
    int64_t rows, columns, padded;
    int64_t *status;
    float *scratch; /* rows of `padded` floats, for row ops */
    const as_row_ops *row_ops;
    char *data[AS_MAX_OPERANDS];
    int64_t steps[AS_MAX_OPERANDS];
} as_tile;

/* The rest is shared among the driver's own files. */

AS_INLINE const as_operand *as_operand_at(const int64_t *words, int64_t rank, int64_t i) {
    return (const as_operand *)(words + rank + i * (2 + rank));
}
AS_INLINE int64_t as_kind_of(int64_t dtype) { return dtype < AS_F64 ? AS_FLOAT : dtype == AS_F64 ? AS_DOUBLE : AS_INTEGER; }
AS_INLINE int64_t as_kind_bytes(int64_t kind) { return kind == AS_FLOAT ? 4 : 8; }
AS_INLINE int64_t as_element_bytes(int64_t dtype) {
#define AS_BYTES(code, name, block, bytes, ...) bytes,
    static const int8_t bytes[] = {AS_WEIGHT_FORMATS(AS_BYTES, ) 1, 8, 8, 4, 2, 1, 1, 1};
    return bytes[dtype];
}

/* memcpy, for rows of up to some thousand bytes. On those, the C library's choice of a method costs more than it saves. */
AS_INLINE void as_copy_row(char *to, const char *from, int64_t bytes) {
    int64_t last = bytes - (int64_t)sizeof(as_vec);
    if (last < 0) {
        __builtin_memcpy(to, from, (uint64_t)bytes);
        return;
    }
    for (int64_t i = 0; i < last; i += (int64_t)sizeof(as_vec)) {
        as_vec x = *(const as_loose_vec *)(from + i);
        __asm__("" : : "r"(i)); /* or the compiler makes a memcpy of the loop */
        *(as_loose_vec *)(to + i) = x;
    }
    *(as_loose_vec *)(to + last) = *(const as_loose_vec *)(from + last);
}

/* A rectangle of a tensor. Strides count elements. */
typedef struct {
    char *data;
    int64_t dtype, rows, columns, row_stride, column_stride;
} as_patch;

/* Copy a patch to or from dense rows of its kind, `pitch` elements apart. */
void as_stage_in(const as_patch *patch, char *staged, int64_t pitch);
void as_stage_out(const as_patch *patch, const char *staged, int64_t pitch);

/* Copy a patch of int8 or uint8 to dense rows of floats. */
void as_stage_bytes(const as_patch *patch, float *staged, int64_t pitch);

/* The state of a reduction along one row. */
typedef struct {
    union {
        double real;
        int64_t integer;
    };
    int64_t where;
} as_fold;

/* Takes in columns `first` to `first + count` of a row. AS_CUMSUM also overwrites them with the running sums. */
void as_fold_row(as_fold *fold, int64_t finish, int64_t kind, void *row, int64_t first, int64_t count);

extern const as_row_ops as_all_row_ops;
