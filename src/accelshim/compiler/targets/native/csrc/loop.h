/* The loop driver's arguments, and what it hands to a generated function.

   A generated function knows an expression and nothing else: no sizes, strides or storage types. The driver walks the
   tensors in tiles and stages through the first-level cache whatever is not already rows of whole vectors. That keeps
   generated code small, and the same for every layer and shape. */
#ifndef AS_LOOP_H
#define AS_LOOP_H

#include "vec.h"

/* These continue as_dtype. A counter has no memory: an element's value is its address. */
enum as_loop_dtype { AS_F64 = AS_BOOL + 1, AS_I64, AS_I32, AS_I16, AS_I8, AS_U8, AS_COUNTER };

/* What a type is computed in. A bool is a float that is 0 or 1. */
enum as_kind { AS_FLOAT, AS_DOUBLE, AS_INTEGER };

enum as_finish { AS_STORE, AS_SUM, AS_PROD, AS_MAX, AS_MIN, AS_ARGMAX, AS_ARGMIN, AS_CUMSUM };

enum { AS_MAX_OPERANDS = 48, AS_MAX_RANK = 64 };

/* Reads `count` floats and writes as many, to another place. */
typedef void as_row_op(float *out, const float *x, int64_t count, float eps);
typedef struct {
    as_row_op *layer_norm, *rms_norm, *softmax, *rotate_halves, *rotate_pairs;
} as_row_ops;

/* Row r of operand i starts at data[i] + r * steps[i] and has `padded` elements of its kind, or one if the operand is
   the same along a row. Operand 0 is the result. */
typedef struct {
    int64_t rows, columns, padded;
    int64_t *status;
    float *scratch; /* rows of `padded` floats, for row ops */
    const as_row_ops *row_ops;
    char *data[AS_MAX_OPERANDS];
    int64_t steps[AS_MAX_OPERANDS];
} as_tile;

typedef void as_body(const as_tile *tile);

typedef struct {
    char *data;
    int64_t dtype, strides[];
} as_operand;

/* `words` holds the shape, whose last two dimensions are a tile's, and then `count` as_operands. With no body, the
   result is operand 1. Any finish but AS_STORE works along the last dimension. No size is 0. */
typedef struct {
    as_body *body;
    int64_t finish, kind, scratch_rows, tile_rows, tile_columns, rank, count, words[];
} as_loop_args;

/* `words` holds the shape and then as_operands: the tensor that is walked in order, the table, and the indices. After
   them come the size and the stride of each dimension of the table that an index addresses. */
typedef struct {
    int64_t wrap, rank, count, words[];
} as_index_args;

as_step as_loop, as_index_read, as_index_write, as_index_add;
as_workspace_bytes as_loop_workspace;

/* The rest is shared among the driver's own files. */

AS_INLINE const as_operand *as_operand_at(const int64_t *words, int64_t rank, int64_t i) {
    return (const as_operand *)(words + rank + i * (2 + rank));
}
AS_INLINE int64_t as_kind_of(int64_t dtype) { return dtype < AS_F64 ? AS_FLOAT : dtype == AS_F64 ? AS_DOUBLE : AS_INTEGER; }
AS_INLINE int64_t as_kind_bytes(int64_t kind) { return kind == AS_FLOAT ? 4 : 8; }
AS_INLINE int64_t as_element_bytes(int64_t dtype) {
    static const int8_t bytes[] = {4, 2, 2, 1, 8, 8, 4, 2, 1, 1, 1};
    return bytes[dtype];
}

/* A rectangle of a tensor. Strides count elements. */
typedef struct {
    char *data;
    int64_t dtype, rows, columns, row_stride, column_stride;
} as_patch;

/* Copy a patch to or from dense rows of its kind, `pitch` elements apart. */
void as_stage_in(const as_patch *patch, char *staged, int64_t pitch);
void as_stage_out(const as_patch *patch, const char *staged, int64_t pitch);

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

#endif
