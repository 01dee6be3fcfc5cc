/* Bias, activation, gate and residual, applied to a tile of the result one strip at a time while it is in cache. */
#include "block.h"
#include "vec_math.h"

enum { STRIP_ROWS = 16, STRIP_COLS = 128 }; /* 16 rows fill a cache line of a transposed output */

#define FOR_EACH_VECTOR(expression)                        \
    for (int64_t i = 0; i < rows; i++)                     \
        for (int64_t j = 0; j < cols; j += AS_LANES) {     \
            as_vec x = as_load(tile + i * row_step + j);   \
            as_store(tile + i * row_step + j, expression); \
        }

AS_INLINE int is_dense(const as_view *view) { return view->dtype == AS_F32 && view->col_stride == 1; }

static void combine(int64_t kind, as_view operand, float *tile, int64_t row_step, int64_t rows, int64_t cols) {
    _Alignas(64) float staged[STRIP_ROWS * STRIP_COLS];
    const float *values = operand.data;
    int64_t step = operand.row_stride;
    if (!is_dense(&operand) || cols % AS_LANES) {
        as_read_block(staged, STRIP_COLS, &operand, step ? rows : 1, cols);
        values = staged, step = step ? STRIP_COLS : 0;
    }
    if (kind == AS_ADD) {
        FOR_EACH_VECTOR(x + as_load(values + i * step + j))
    } else {
        FOR_EACH_VECTOR(x * as_load(values + i * step + j))
    }
}

static void activate(const as_epilogue_op *op, float *tile, int64_t row_step, int64_t rows, int64_t cols) {
    float scalar = (float)op->scalar;
    switch (op->kind) {
    case AS_SCALE: FOR_EACH_VECTOR(x * scalar) break;
    case AS_RELU: FOR_EACH_VECTOR(as_relu(x)) break;
    case AS_SILU: FOR_EACH_VECTOR(as_silu(x)) break;
    case AS_GELU: FOR_EACH_VECTOR(as_gelu(x)) break;
    case AS_GELU_TANH: FOR_EACH_VECTOR(as_gelu_tanh(x)) break;
    }
}

enum { TOGETHER = 4 };

/* The last ops and the store in one pass, where the operands and `out` are all dense floats. */
static void combine_and_store(as_view out, const as_epilogue_op *ops, const as_view *operands, int64_t count,
                              const float *tile, int64_t row_step, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j += TOGETHER * AS_LANES) {
            as_vec x[TOGETHER];
            AS_UNROLL for (int v = 0; v < TOGETHER; v++) x[v] = as_load(tile + i * row_step + j + v * AS_LANES);
            for (int64_t op = 0; op < count; op++) {
                const float *values = (const float *)operands[op].data + i * operands[op].row_stride + j;
                if (ops[op].kind == AS_ADD) {
                    AS_UNROLL for (int v = 0; v < TOGETHER; v++) x[v] += as_load(values + v * AS_LANES);
                } else {
                    AS_UNROLL for (int v = 0; v < TOGETHER; v++) x[v] *= as_load(values + v * AS_LANES);
                }
            }
            float *to = (float *)out.data + i * out.row_stride + j;
            AS_UNROLL for (int v = 0; v < TOGETHER; v++) as_store(to + v * AS_LANES, x[v]);
        }
}

/* Returns how many of the rows it did: a strip ends where any of its matrices starts a new group. */
static int64_t finish_strip(const as_epilogue *epilogue, float *tile, int64_t row_step, int64_t row, int64_t col,
                            int64_t rows, int64_t cols) {
    as_view operands[AS_MAX_EPILOGUE_OPS], out = as_matrix_from(&epilogue->out, row, col, &rows);
    for (int64_t i = 0; i < epilogue->count; i++)
        if (as_has_operand(&epilogue->ops[i]))
            operands[i] = as_matrix_from(&epilogue->ops[i].operand, row, col, &rows);
    int stores_dense = is_dense(&out) && cols % (TOGETHER * AS_LANES) == 0;
    int64_t apart = epilogue->count; /* the ops that get a pass of their own */
    while (stores_dense && apart && as_has_operand(&epilogue->ops[apart - 1]) && is_dense(&operands[apart - 1]))
        apart--;
    for (int64_t i = 0; i < apart; i++) {
        const as_epilogue_op *op = &epilogue->ops[i];
        if (as_has_operand(op)) combine(op->kind, operands[i], tile, row_step, rows, cols);
        else activate(op, tile, row_step, rows, cols);
    }
    if (stores_dense)
        combine_and_store(out, epilogue->ops + apart, operands + apart, epilogue->count - apart, tile, row_step, rows,
                          cols);
    else as_write_block(&out, tile, row_step, rows, cols);
    return rows;
}

void as_run_epilogue(const as_epilogue *epilogue, float *tile, int64_t row_step, int64_t row, int64_t col, int64_t rows,
               int64_t cols) {
    for (int64_t j = 0; j < cols; j += STRIP_COLS)
        for (int64_t i = 0; i < rows;)
            i += finish_strip(epilogue, tile + i * row_step + j, row_step, row + i, col + j,
                              as_min(STRIP_ROWS, rows - i), as_min(STRIP_COLS, cols - j));
}
