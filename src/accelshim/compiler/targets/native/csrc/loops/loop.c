/* The loop driver: splits a strided loop nest into tiles, and the tiles among the threads. */
#include "loops/loop.h"

#include <string.h>

#include "team/team.h"

enum { FOLD_ROWS = 256 }; /* no tile has more rows */
enum { SCAN_ROWS = 4 };
enum { TEMPORARY_BYTES = AS_TEMPORARY_VECTORS * AS_WIDE_VECTOR_BYTES };

static int64_t pitch_of(const as_loop_args *loop) { return as_round_up(loop->tile_columns, AS_LANES); }
static int64_t stage_bytes(const as_loop_args *loop) { return as_round_up(loop->tile_rows * pitch_of(loop) * 8, 64) + 64; }
static int64_t scratch_bytes(const as_loop_args *loop) { return as_round_up(loop->tile_rows * pitch_of(loop) * 4, 64); }
static int64_t thread_bytes(const as_loop_args *loop) {
    int64_t staging = (loop->count + 1) * stage_bytes(loop);
    return staging + loop->scratch_tiles * scratch_bytes(loop) + loop->temporaries * TEMPORARY_BYTES;
}

int64_t as_loop_workspace(const void *args, int64_t threads) { return threads * thread_bytes(args); }

/* Where a tile lies. */
typedef struct {
    int64_t outer[AS_MAX_RANK], row, column, rows, columns;
} tile_position;

static as_patch patch_of(const as_loop_args *loop, int64_t i, const tile_position *at) {
    const as_operand *x = as_operand_at(loop->words, loop->rank, i);
    int64_t row_stride = x->strides[loop->rank - 2], column_stride = x->strides[loop->rank - 1];
    int64_t offset = at->row * row_stride + at->column * column_stride;
    for (int64_t dim = 0; dim < loop->rank - 2; dim++) offset += at->outer[dim] * x->strides[dim];
    char *data = (char *)((intptr_t)x->data + offset * as_element_bytes(x->dtype));
    return (as_patch){data, x->dtype, at->rows, at->columns, row_stride, column_stride};
}

static int is_computable(int64_t dtype) { return dtype == AS_F32 || dtype == AS_F64 || dtype == AS_I64; }

/* The lanes past a row's end repeat its last element, so that they raise no error that the row would not. */
static void pad_rows(char *staged, const as_patch *patch, int64_t pitch) {
    int64_t end = as_round_up(patch->columns, AS_LANES);
    for (int64_t r = 0; r < patch->rows; r++)
        for (int64_t j = r * pitch + patch->columns; j < r * pitch + end; j++)
            if (as_kind_of(patch->dtype) == AS_FLOAT) memcpy(staged + j * 4, staged + (j - 1) * 4, 4);
            else memcpy(staged + j * 8, staged + (j - 1) * 8, 8);
}

static int is_dense(const as_patch *patch) { return is_computable(patch->dtype) && patch->column_stride == 1; }

/* An operand that is the same along a row becomes one vector for each row. */
static as_slot fetch_uniform(as_patch patch, char *staged) {
    int64_t bytes = as_kind_bytes(as_kind_of(patch.dtype));
    const char *numbers = patch.data;
    int64_t step = patch.row_stride * bytes;
    if (!is_computable(patch.dtype)) {
        patch.columns = 1;
        as_stage_in(&patch, staged, AS_LANES);
        numbers = staged, step = AS_LANES * bytes;
    }
    for (int64_t r = 0; r < patch.rows; r++) {
        if (bytes == 4) {
            as_store((float *)staged + r * AS_LANES, as_splat(*(const float *)(numbers + r * step)));
        } else {
            int64_t bits;
            memcpy(&bits, numbers + r * step, 8);
            for (int64_t lane = 0; lane < AS_LANES; lane++) memcpy(staged + (r * AS_LANES + lane) * 8, &bits, 8);
        }
    }
    return as_slot_of_rows(staged, patch.row_stride ? AS_LANES * bytes : 0, 0);
}

static as_slot fetch(as_patch patch, char *staged, int64_t pitch) {
    int64_t bytes = as_kind_bytes(as_kind_of(patch.dtype)), whole = patch.columns % AS_LANES == 0;
    if (is_dense(&patch) && whole) return as_slot_of_rows(patch.data, patch.row_stride * bytes, AS_LANES * bytes);
    if (patch.row_stride == 0) patch.rows = 1;
    if (patch.column_stride == 0) return fetch_uniform(patch, staged);
    as_stage_in(&patch, staged, pitch);
    if (!whole) pad_rows(staged, &patch, pitch);
    return as_slot_of_rows(staged, patch.row_stride ? pitch * bytes : 0, AS_LANES * bytes);
}

/* The slots after the operands', which are the same for every tile. */
static void place_scratch(const as_loop_args *loop, as_slot *slot, char *memory) {
    for (int64_t i = 0; i < loop->scratch_tiles; i++, memory += scratch_bytes(loop))
        *slot++ = as_slot_of_rows(memory, pitch_of(loop) * 4, AS_LANES * 4);
    for (int64_t i = 0; i < loop->temporaries; i++, memory += TEMPORARY_BYTES)
        *slot++ = (as_slot){memory, 0, 0, {AS_WIDE_VECTOR_BYTES, AS_WIDE_VECTOR_BYTES}};
}

static void copy(const as_patch *to, const as_patch *from, char *staged, int64_t pitch) {
    if (as_kind_of(to->dtype) != as_kind_of(from->dtype)) {
        as_stage_bytes(from, is_dense(to) ? (float *)to->data : (float *)staged, is_dense(to) ? to->row_stride : pitch);
        if (!is_dense(to)) as_stage_out(to, staged, pitch);
    } else if (is_dense(to)) {
        as_stage_in(from, to->data, to->row_stride);
    } else if (is_dense(from)) {
        as_stage_out(to, from->data, from->row_stride);
    } else {
        as_stage_in(from, staged, pitch);
        as_stage_out(to, staged, pitch);
    }
}

static void store_folds(const as_loop_args *loop, as_patch out, const as_fold *folds, char *staged) {
    for (int64_t r = 0; r < out.rows; r++) {
        if (loop->finish == AS_ARGMAX || loop->finish == AS_ARGMIN) ((int64_t *)staged)[r] = folds[r].where;
        else if (loop->kind == AS_INTEGER) ((int64_t *)staged)[r] = folds[r].integer;
        else if (loop->kind == AS_DOUBLE) ((double *)staged)[r] = folds[r].real;
        else ((float *)staged)[r] = (float)folds[r].real;
    }
    out.columns = 1;
    as_stage_out(&out, staged, 1);
}

AS_INLINE as_vec combined(int64_t finish, as_vec a, as_vec b) {
    return finish == AS_SUM ? a + b : finish == AS_MAX ? as_maximum(a, b) : as_minimum(a, b);
}

AS_INLINE void fold_rows(int64_t finish, tile_position at, const float *rows, int64_t step, float *sums) {
    for (int64_t j = 0; j < at.columns; j += AS_LANES) {
        as_vec sum = as_load(rows + j);
        for (int64_t r = 1; r < at.rows; r++) sum = combined(finish, sum, as_load(rows + r * step + j));
        as_store(sums + j, at.row ? combined(finish, as_load(sums + j), sum) : sum);
    }
}

/* Folds a tile's rows, which are `step` apart, into those before them, and stores the result after the last row. */
static void fold_down(const as_loop_args *loop, const tile_position *at, const float *rows, int64_t step, char *stages) {
    float *sums = (float *)(stages + loop->count * stage_bytes(loop));
    if (loop->finish == AS_SUM) fold_rows(AS_SUM, *at, rows, step, sums);
    else if (loop->finish == AS_MAX) fold_rows(AS_MAX, *at, rows, step, sums);
    else fold_rows(AS_MIN, *at, rows, step, sums);
    as_patch out = patch_of(loop, 0, at);
    out.rows = 1;
    if (at->row + at->rows == loop->words[loop->rank - 2]) as_stage_out(&out, (const char *)sums, 0);
}

/* Running sums of several rows at once, since each addition has to wait for the one before it. */
static void scan_rows(as_fold *folds, float *to, int64_t to_step, const float *from, int64_t step, const tile_position *at) {
    double sums[SCAN_ROWS];
    AS_UNROLL for (int r = 0; r < SCAN_ROWS; r++) sums[r] = at->column ? folds[r].real : 0;
    for (int64_t j = 0, columns = at->columns; j < columns; j++)
        AS_UNROLL for (int r = 0; r < SCAN_ROWS; r++) to[r * to_step + j] = (float)(sums[r] += from[r * step + j]);
    AS_UNROLL for (int r = 0; r < SCAN_ROWS; r++) folds[r].real = sums[r];
}

static void run_tile(const as_loop_args *loop, const tile_position *at, as_tile *tile, char *stages, as_fold *folds) {
    int64_t pitch = pitch_of(loop), bytes = as_kind_bytes(loop->kind);
    as_patch out = patch_of(loop, 0, at);
    int scans = loop->finish == AS_CUMSUM && loop->kind == AS_FLOAT;
    if (loop->instructions) {
        tile->rows = at->rows, tile->columns = at->columns;
        for (int64_t i = 1; i < loop->count; i++)
            tile->slots[i] = fetch(patch_of(loop, i, at), stages + i * stage_bytes(loop), pitch);
        int direct = loop->finish == AS_STORE && is_dense(&out) && out.columns % AS_LANES == 0;
        int64_t row_step = (direct ? out.row_stride : pitch) * bytes;
        tile->slots[0] = as_slot_of_rows(direct ? out.data : stages, row_step, AS_LANES * bytes);
        const void *after_operands = as_operand_at(loop->words, loop->rank, loop->count);
        as_interpret(tile, after_operands, loop->instructions);
        if (direct) return;
    } else {
        as_patch from = patch_of(loop, 1, at);
        if (loop->finish == AS_STORE) {
            copy(&out, &from, stages, pitch);
            return;
        }
        if (scans && is_dense(&from) && is_dense(&out) && at->rows == SCAN_ROWS) {
            scan_rows(folds, (float *)out.data, out.row_stride, (const float *)from.data, from.row_stride, at);
            return;
        }
        if (loop->down && is_dense(&from) && from.columns % AS_LANES == 0) {
            fold_down(loop, at, (const float *)from.data, from.row_stride, stages);
            return;
        }
        as_stage_in(&from, stages, pitch);
    }
    if (loop->down) {
        fold_down(loop, at, (const float *)stages, pitch, stages);
        return;
    }
    int64_t r = 0;
    for (float *rows = (float *)stages; scans && r + SCAN_ROWS <= at->rows; r += SCAN_ROWS)
        scan_rows(folds + r, rows + r * pitch, pitch, rows + r * pitch, pitch, at);
    if (loop->finish != AS_STORE)
        for (; r < at->rows; r++)
            as_fold_row(&folds[r], loop->finish, loop->kind, stages + r * pitch * bytes, at->column, at->columns);
    if (loop->finish == AS_STORE || loop->finish == AS_CUMSUM) as_stage_out(&out, stages, pitch);
    else if (at->column + at->columns == loop->words[loop->rank - 1]) store_folds(loop, out, folds, stages);
}

/* The tiles down and across the last two dimensions, in all, and of one reduction, which a single task must do. */
typedef struct {
    int64_t down, across, all, reduced;
} tiling;

static tiling tiling_of(const as_loop_args *loop) {
    const int64_t *shape = loop->words, outer_rank = loop->rank - 2;
    tiling tiles = {as_ceil_div(shape[outer_rank], loop->tile_rows), as_ceil_div(shape[outer_rank + 1], loop->tile_columns)};
    tiles.all = tiles.down * tiles.across;
    for (int64_t dim = 0; dim < outer_rank; dim++) tiles.all *= shape[dim];
    tiles.reduced = loop->finish == AS_STORE ? 1 : loop->down ? tiles.down : tiles.across;
    return tiles;
}

static void run_tiles(const as_team *team, const void *args, as_task task) {
    const as_loop_args *loop = args;
    const int64_t *shape = loop->words, outer_rank = loop->rank - 2;
    tiling tiles = tiling_of(loop);
    int64_t rows = shape[outer_rank], columns = shape[outer_rank + 1], down = tiles.down, across = tiles.across;
    as_range mine = as_split(task, tiles.all, tiles.reduced);

    char *stages = team->workspace + team->id * thread_bytes(loop);
    as_tile tile;
    tile.status = team->status;
    place_scratch(loop, tile.slots + loop->count, stages + (loop->count + 1) * stage_bytes(loop));
    as_fold folds[FOLD_ROWS];
    tile_position at;
    at.column = (loop->down ? mine.begin / down : mine.begin) % across * loop->tile_columns;
    at.row = loop->down ? 0 : mine.begin / across % down * loop->tile_rows;
    for (int64_t dim = outer_rank - 1, rest = mine.begin / across / down; dim >= 0; rest /= shape[dim--])
        at.outer[dim] = rest % shape[dim];

    for (int64_t n = mine.begin; n < mine.end; n++) {
        at.rows = as_min(loop->tile_rows, rows - at.row), at.columns = as_min(loop->tile_columns, columns - at.column);
        run_tile(loop, &at, &tile, stages, folds);
        if (loop->down && (at.row += loop->tile_rows) < rows) continue;
        if (loop->down) at.row = 0;
        if ((at.column += loop->tile_columns) < columns) continue;
        at.column = 0;
        if (!loop->down && (at.row += loop->tile_rows) < rows) continue;
        at.row = 0;
        for (int64_t dim = outer_rank - 1; dim >= 0 && ++at.outer[dim] == shape[dim]; dim--) at.outer[dim] = 0;
    }
}

void as_loop(const as_team *team, const void *args) {
    const as_loop_args *loop = args;
    if (loop->words[loop->rank - 2] == 0 || loop->words[loop->rank - 1] == 0) return;
    int64_t bytes = 0;
    for (int64_t i = 0; i < loop->count; i++) {
        const as_operand *x = as_operand_at(loop->words, loop->rank, i);
        int64_t own = as_element_bytes(x->dtype);
        for (int64_t dim = 0; dim < loop->rank; dim++) own *= x->strides[dim] ? loop->words[dim] : 1;
        bytes += own;
    }
    tiling tiles = tiling_of(loop);
    int64_t worked_on = 4 * tiles.all * loop->tile_rows * loop->tile_columns; /* more, where operands are broadcast */
    as_share(team, run_tiles, args, as_tasks_for(team, tiles.all / tiles.reduced, as_max(bytes, worked_on)), bytes);
}
