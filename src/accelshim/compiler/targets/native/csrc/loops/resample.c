/* Linear and cubic interpolation along one dimension, or two. */
#include "loops/loop.h"
#include "team/team.h"

/* Both write their first row at args->out. */
AS_INLINE void resample_elements(const as_resample_args *args, as_range rows, int64_t taps) {
    int64_t count = args->count;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *x = args->x + row * args->length;
        float *restrict out = args->out + (row - rows.begin) * count;
        for (int64_t j = 0; j < count; j++) {
            float sum = 0;
            AS_UNROLL for (int64_t t = 0; t < taps; t++)
                sum += args->weights[t * count + j] * x[args->indices[t * count + j]];
            out[j] = sum;
        }
    }
}

AS_INLINE void resample_vectors(const as_resample_args *args, as_range rows, int64_t taps) {
    int64_t count = args->count, inner = args->inner;
    for (int64_t row = rows.begin, j = row % count; row < rows.end; row++, j = j + 1 < count ? j + 1 : 0) {
        const float *x = args->x + row / count * args->length * inner, *from[4];
        float weights[4];
        AS_UNROLL for (int64_t t = 0; t < taps; t++)
            from[t] = x + args->indices[t * count + j] * inner, weights[t] = args->weights[t * count + j];
        for (int64_t i = 0; i < inner; i += AS_LANES) {
            as_vec sum = {0};
            AS_UNROLL for (int64_t t = 0; t < taps; t++) sum += weights[t] * as_read_part(from[t], i, inner - i, AS_F32);
            as_write_part(args->out, (row - rows.begin) * inner + i, inner - i, AS_F32, sum);
        }
    }
}

static int is_in_bounds(const as_team *team, const as_resample_args *args) {
    for (int64_t i = 0; i < args->taps * args->count; i++)
        if ((uint64_t)args->indices[i] >= (uint64_t)args->length) {
            *team->status = AS_OUT_OF_BOUNDS;
            return 0;
        }
    return 1;
}

static void elements(as_resample_args args, as_range rows) {
    args.taps == 2 ? resample_elements(&args, rows, 2) : resample_elements(&args, rows, 4);
}

static void vectors(as_resample_args args, as_range rows) {
    args.taps == 2 ? resample_vectors(&args, rows, 2) : resample_vectors(&args, rows, 4);
}

static int64_t row_count(const as_resample_args *args) { return args->outer * (args->inner == 1 ? 1 : args->count); }
static int64_t bytes_of(const as_resample_args *args) { return 4 * args->outer * (args->length + args->count) * args->inner; }

static void resample_share(const as_team *team, const void *pointer, as_task task) {
    as_resample_args args = *(const as_resample_args *)pointer;
    as_range rows = as_split(task, row_count(&args), 1);
    args.out += rows.begin * (args.inner == 1 ? args.count : args.inner);
    args.inner == 1 ? elements(args, rows) : vectors(args, rows);
}

void as_resample(const as_team *team, const void *args) {
    if (is_in_bounds(team, args)) as_share_evenly(team, resample_share, args, row_count(args), bytes_of(args));
}

static int64_t row_bytes(const as_resample_twice_args *args) { return as_round_up(args->first.inner * sizeof(float), 64); }

int64_t as_resample_twice_workspace(const void *args, int64_t threads) { return threads * row_bytes(args); }

static void resample_share_twice(const as_team *team, const void *pointer, as_task task) {
    const as_resample_twice_args *args = pointer;
    as_resample_args first = args->first, second = args->second;
    second.x = first.out = (float *)(team->workspace + team->id * row_bytes(args));
    as_range rows = as_split(task, second.outer, 1);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        vectors(first, (as_range){row, row + 1});
        second.out = args->second.out + row * second.count * second.inner;
        second.inner == 1 ? elements(second, (as_range){0, 1}) : vectors(second, (as_range){0, second.count});
    }
}

void as_resample_twice(const as_team *team, const void *pointer) {
    const as_resample_twice_args *args = pointer;
    if (is_in_bounds(team, &args->first) && is_in_bounds(team, &args->second))
        as_share_evenly(team, resample_share_twice, args, args->second.outer, bytes_of(&args->first));
}
