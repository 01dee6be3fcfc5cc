/* The processors other than top-p. */
#include <stdlib.h>

#include "sampling/rows.h"
#include "sampling/sampling.h"

int64_t as_penalize(float *scores, int64_t rows, int64_t size, const int64_t *ids, int64_t length,
                    const int64_t *starts, float penalty) {
    for (int64_t i = 0; i < rows * length; i++)
        if (ids[i] < 0 || ids[i] >= size) return 0;
    float *before = malloc((length + 1) * sizeof *before); /* a token that comes twice is penalized once */
    if (!before) return 0;
    for (int64_t row = 0; row < rows; row++, scores += size, ids += length) {
        int64_t start = starts ? as_max(starts[row], 0) : 0;
        for (int64_t i = start; i < length; i++) before[i] = scores[ids[i]];
        for (int64_t i = start; i < length; i++)
            scores[ids[i]] = before[i] < 0 ? before[i] * penalty : before[i] / penalty;
    }
    free(before);
    return 1;
}

void as_divide(float *scores, int64_t rows, int64_t size, float temperature) {
    int64_t at = 0;
    for (; at + AS_LANES <= rows * size; at += AS_LANES) as_store(scores + at, as_load(scores + at) / temperature);
    for (; at < rows * size; at++) scores[at] /= temperature;
}

int64_t as_top_k(float *scores, int64_t rows, int64_t size, int64_t k, float fill) {
    float *least = malloc((rows + k) * sizeof *least);
    int is_good = least != NULL;
    for (int64_t row = 0; row < rows && is_good; row++) {
        least[row] = kth_greatest(scores + row * size, size, k, least + rows);
        is_good = least[row] == least[row];
    }
    for (int64_t row = 0; row < rows && is_good; row++, scores += size) cut(scores, scores, size, least[row], fill);
    free(least);
    return is_good;
}

void as_min_p(float *scores, int64_t rows, int64_t size, const float *probabilities, float share, float fill) {
    for (int64_t row = 0; row < rows; row++, scores += size, probabilities += size) {
        float greatest;
        cut(scores, probabilities, size, share * kth_greatest(probabilities, size, 1, &greatest), fill);
    }
}
