#include "prefetch.h"

void as_prefetch_later(as_lookahead *ahead, const as_view *view, int64_t rows, int64_t cols) {
    int by_row = view->col_stride == 1;
    if ((!by_row && view->row_stride != 1) || rows <= 0 || cols <= 0 || ahead->count == AS_MAX_STREAMS) return;
    int64_t size = as_size_of(view->dtype), stride = (by_row ? view->row_stride : view->col_stride) * size;
    uintptr_t start = (uintptr_t)view->data;
    int64_t slack = stride % AS_LINE ? AS_LINE - size : (int64_t)(start % AS_LINE);
    int64_t run_bytes = as_round_up((by_row ? cols : rows) * size + slack, AS_LINE), runs = by_row ? rows : cols;
    ahead->streams[ahead->count++] =
        (as_stream){start, start + run_bytes, run_bytes, stride, runs * run_bytes / AS_LINE, 0};
}

void as_prefetch_output(as_lookahead *ahead, const as_view *view, int64_t rows, int64_t cols) {
    int64_t before = ahead->count;
    as_prefetch_later(ahead, view, rows, cols);
    if (ahead->count > before) ahead->streams[before].is_written = 1;
}

void as_prefetch_epilogue(as_lookahead *ahead, const as_epilogue *epilogue, int64_t row, int64_t col, int64_t rows,
                         int64_t cols) {
    for (int64_t i = 0; i <= epilogue->count; i++) {
        const as_matrix *matrix = i < epilogue->count ? &epilogue->ops[i].operand : &epilogue->out;
        if ((i < epilogue->count && !as_has_operand(&epilogue->ops[i])) || !matrix->row_stride || !matrix->col_stride)
            continue;
        int64_t count = rows;
        as_view view = as_matrix_from(matrix, row, col, &count);
        (i < epilogue->count ? as_prefetch_later : as_prefetch_output)(ahead, &view, count, cols);
    }
}

void as_set_pace(as_lookahead *ahead, int64_t calls) {
    int64_t lines = 0;
    for (int64_t i = 0; i < ahead->count; i++) lines += ahead->streams[i].lines;
    ahead->pace = as_ceil_div(lines, as_max(calls - ahead->count, 1));
}
