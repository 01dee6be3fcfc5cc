/* The template of an as_quantizer with one scale for a row. The weights go through it on every call. */
#include "int8/rows.h"

/* Each row is rounded after the next one is rotated, which hides the time that it takes to work out its scale. */
void AS_NAME(const as_quantizing *job) {
    as_vec rotated[2][AS_INT8_SLICE / AS_LANES];
    float factors[2];
    for (int64_t i = 0; i <= job->rows; i++) {
        if (i < job->rows) {
            float largest = rotate_row(rotated[i % 2], job, i);
            int is_zero = largest < LEAST_MAGNITUDE;
            /* The rotation makes a row 8 times longer, which its scale undoes. */
            job->scales[i] = AS_EXACT ? 1 : is_zero ? 0 : largest * (1.0f / (8 * 127));
            factors[i % 2] = AS_EXACT ? 1 : is_zero ? 0 : 127 / largest;
        }
        if (i == 0) continue;
        int64_t last = i - 1;
        int32_t *to = job->lanes + last * job->row_step;
        if (!job->offsets) round_row(to, job->chunk_step, rotated[last % 2], job->chunks, factors[last % 2], 1);
        else job->offsets[last] = -round_row(to, job->chunk_step, rotated[last % 2], job->chunks, factors[last % 2], 0);
    }
}
