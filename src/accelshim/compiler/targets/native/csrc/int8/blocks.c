/* Quantizes a dense weight to Q8_0, for decoding: each 32 values of a row become a float16 scale and a byte each. */
#include "matmul/matmul.h"

enum { BLOCK_BYTES = 2 + AS_RUN, PIECE = 8 * AS_RUN };

/* The scale is rounded up, so that no code passes 127. It is NaN for values that are not finite. */
static void quantize_block(uint8_t *to, const float *from) {
    typedef int8_t narrow __attribute__((vector_size(AS_LANES), aligned(1), may_alias));
    as_vec largest = {0};
    AS_UNROLL for (int i = 0; i < AS_RUN; i += AS_LANES) largest = as_maximum(largest, as_abs(as_load(from + i)));
    float size = as_max_lanes(largest), exact = size * (1.0f / 127) + size * 0;
    uint16_t half = as_to_f16(exact);
    half += as_from_f16(half) < exact;
    float factor = half ? 1 / as_from_f16(half) : 0;
    __builtin_memcpy(to, &half, 2);
    /* Adding 1.5 * 2^23 rounds a number, and leaves it in a float's lowest bits. */
    AS_UNROLL for (int i = 0; i < AS_RUN; i += AS_LANES)
        *(narrow *)(to + 2 + i) = __builtin_convertvector((as_ivec)(as_load(from + i) * factor + 0x1.8p23f), narrow);
}

/* A unit of work is AS_LANES rows of one group, which can be read quickly in either layout. */
static void quantize_rows(const as_team *team, const void *pointer, as_task task) {
    const as_quantize_args *args = pointer;
    int64_t n = args->weight.n, per_group = as_ceil_div(n, AS_LANES);
    _Alignas(AS_LINE) float staged[AS_LANES * PIECE];
    as_range units = as_split(task, args->groups * per_group, 1);
    for (int64_t unit = units.begin; unit < units.end; unit++) {
        int64_t group = unit / per_group, first = unit % per_group * AS_LANES, rows = as_min(AS_LANES, n - first);
        for (int64_t start = 0; start < args->k; start += PIECE) {
            as_view piece = as_view_from(as_transposed(as_weights(&args->weight, group)), first, start);
            int64_t length = as_min(PIECE, args->k - start);
            as_read_block(staged, PIECE, &piece, rows, length);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t at = 0; at < length; at += AS_RUN) {
                    int64_t block = ((group * n + first + row) * args->k + start + at) / AS_RUN;
                    quantize_block((uint8_t *)args->out + block * BLOCK_BYTES, staged + row * PIECE + at);
                }
        }
    }
}

void as_quantize_blocks(const as_team *team, const void *pointer) {
    const as_quantize_args *args = pointer;
    int64_t units = args->groups * as_ceil_div(args->weight.n, AS_LANES);
    if (args->out) as_share_evenly(team, quantize_rows, args, units, args->groups * as_weight_bytes(&args->weight, args->k));
}
