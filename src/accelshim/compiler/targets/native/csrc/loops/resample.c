/* Linear and cubic interpolation along one dimension. */
#include "loops/loop.h"

AS_INLINE void resample_elements(const as_resample_args *args, as_range rows, int64_t taps) {
    int64_t count = args->count;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float *x = args->x + row * args->length;
        float *restrict out = args->out + row * count;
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
            as_write_part(args->out, row * inner + i, inner - i, AS_F32, sum);
        }
    }
}

void as_resample(const as_team *team, const void *pointer) {
    const as_resample_args args = *(const as_resample_args *)pointer;
    for (int64_t i = 0; i < args.taps * args.count; i++)
        if ((uint64_t)args.indices[i] >= (uint64_t)args.length) {
            *team->status = AS_OUT_OF_BOUNDS;
            return;
        }
    as_range rows = as_split(team, args.outer * (args.inner == 1 ? 1 : args.count), 1);
    if (args.inner == 1) args.taps == 2 ? resample_elements(&args, rows, 2) : resample_elements(&args, rows, 4);
    else args.taps == 2 ? resample_vectors(&args, rows, 2) : resample_vectors(&args, rows, 4);
}
