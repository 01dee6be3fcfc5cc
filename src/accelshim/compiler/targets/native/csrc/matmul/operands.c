/* Writes an operand of one of torch's matmuls, which can neither read a packed weight nor quantize as we do. */
#include "int8/int8.h"
#include "packed/packed.h"
#include "team/team.h"

enum { ROWS = 8, STEP = AS_INT8_SLICE + AS_LINE / 4 };

static void read_rows(float *staged, const as_operand_args *args, int64_t row, int64_t rows, int64_t col, int64_t cols) {
    if (args->dtype == AS_PACKED) {
        int64_t first = args->packing.first + row * args->row_stride + col;
        args->packing.unpack(&(as_packed_rows){args->data, &args->packing, first, args->row_stride, rows, cols}, staged,
                             STEP, AS_F32);
    } else {
        as_view part = as_view_from((as_view){(void *)args->data, args->dtype, args->row_stride, args->col_stride}, row, col);
        as_read_block(staged, STEP, &part, rows, cols);
    }
}

static void write_floats(float *staged, const as_operand_args *args, int64_t row, int64_t rows) {
    for (int64_t col = 0; col < args->cols; col += AS_INT8_SLICE) {
        int64_t cols = as_min(AS_INT8_SLICE, args->cols - col);
        as_view to = as_view_from((as_view){args->out, args->out_dtype, args->cols, 1}, row, col);
        read_rows(staged, args, row, rows, col, cols);
        as_write_block(&to, staged, STEP, rows, cols);
    }
}

static void write_integers(float *staged, const as_operand_args *args, int64_t row, int64_t rows) {
    int64_t filled = as_round_up(args->cols, AS_LANES), chunks = as_ceil_div(args->cols, AS_ROTATED);
    read_rows(staged, args, row, rows, 0, args->cols);
    as_zero_block(staged + filled, STEP, rows, chunks * AS_ROTATED - filled);
    as_quantizing job = {staged, AS_F32, STEP, rows, chunks, .chunk_step = AS_ROTATED / 4, .scales = args->scales + row};
    job.row_step = chunks * job.chunk_step, job.lanes = (int32_t *)args->out + row * job.row_step;
    args->quantize(&job);
}

static void write_share(const as_team *team, const void *pointer, as_task task) {
    const as_operand_args *args = pointer;
    _Alignas(AS_LINE) float staged[ROWS * STEP];
    as_range share = as_split(task, args->rows, ROWS);
    for (int64_t row = share.begin; row < share.end; row += ROWS)
        (args->quantize ? write_integers : write_floats)(staged, args, row, as_min(ROWS, share.end - row));
}

void as_write_operand(const as_team *team, const void *pointer) {
    const as_operand_args *args = pointer;
    as_share_evenly(team, write_share, args, as_ceil_div(args->rows, ROWS), 4 * args->rows * args->cols);
}
