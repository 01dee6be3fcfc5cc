/* What the templates of an as_quantizer do to one row: rotate it, and round it into lanes. With AS_EXACT, both operands
   are whole numbers from -128 to 127 already, and are neither rotated nor scaled. */
#pragma once

#include "int8/dot.h"

enum { VECTORS = AS_ROTATED / AS_LANES, LANE_VECTORS = VECTORS / LANE_VALUES };

/* Adding this rounds a number, and leaves it in a float's lowest bits. */
#define ROUNDER 0x1.8p23f

/* A row whose greatest magnitude is less counts as zeros. */
#define LEAST_MAGNITUDE 0x1p-100f

/* The rotation is six rounds of butterflies, one for each bit of a value's index. A value becomes its partner plus or
   minus itself. With these signs a row's mean is spread out too; the usual ones would gather it in a single value. */
#define IS_SUBTRACTED(index, bit) (((bit) % 2 ? (index) >> (bit) : (index) >> (bit) ^ (index) >> ((bit) + 1)) & 1)

AS_INLINE as_vec partners(as_vec x, int bit) {
    if (bit < 2) return bit ? AS_SHUFFLE(x, x, AS_FLIP_2) : AS_SHUFFLE(x, x, AS_FLIP_1);
    return bit == 2 ? AS_SHUFFLE(x, x, AS_FLIP_4) : AS_SHUFFLE(x, x, AS_FLIP_8);
}

AS_INLINE void rotate(as_vec x[VECTORS]) {
    AS_UNROLL for (int bit = 0; bit < 6; bit++) {
        as_vec y[VECTORS];
        AS_UNROLL for (int i = 0; i < VECTORS; i++) {
            if (1 << bit < AS_LANES) {
                as_ivec index = as_lane_index() + i * AS_LANES;
                y[i] = partners(x[i], bit) + x[i] * __builtin_convertvector(1 - 2 * IS_SUBTRACTED(index, bit), as_vec);
            } else {
                as_vec partner = x[i ^ (1 << bit) / AS_LANES];
                y[i] = IS_SUBTRACTED(i * AS_LANES, bit) ? partner - x[i] : partner + x[i];
            }
        }
        AS_UNROLL for (int i = 0; i < VECTORS; i++) x[i] = y[i];
    }
}

/* The greater of two magnitudes. It may lose a NaN. */
AS_INLINE as_vec greater_magnitude(as_vec a, as_vec b) {
#if AS_X86 && AS_LANES == 16 && defined(__AVX512DQ__)
    __asm__("vrangeps $11, %2, %1, %0" : "=v"(a) : "0"(a), "v"(b));
    return a;
#else
    return as_greater(as_abs(a), as_abs(b));
#endif
}

/* Returns the greatest magnitude after the rotation, which is NaN unless the row is finite. It fetches the `next` row
   meanwhile: a row is too short for the CPU's own prefetcher. */
AS_INLINE float rotate_chunks(as_vec *to, const void *from, const void *next, int64_t chunks, int64_t dtype) {
    as_vec largest = {0}, nan_or_zero = {0};
    for (int64_t chunk = 0; chunk < chunks; chunk++, to += VECTORS) {
        as_vec x[VECTORS];
        AS_UNROLL for (int i = 0; i < VECTORS; i++) x[i] = as_read(from, chunk * AS_ROTATED + i * AS_LANES, dtype);
        AS_UNROLL for (int i = 0; i < AS_ROTATED; i += AS_LINE / as_size_of(dtype))
            __builtin_prefetch(as_offset(next, chunk * AS_ROTATED + i, dtype));
        if (!AS_EXACT) rotate(x);
        AS_UNROLL for (int i = 0; i < VECTORS; i++) to[i] = x[i];
        nan_or_zero += x[0] * 0.0f; /* every value of the chunk has reached x[0] */
        AS_UNROLL for (int i = 0; i < VECTORS; i += 2)
            largest = as_greater(largest, greater_magnitude(x[i], x[i + 1]));
    }
    return as_max_lanes(largest + nan_or_zero);
}

AS_INLINE float rotate_row(as_vec *to, const as_quantizing *job, int64_t row) {
    const void *from = as_offset(job->from, row * job->stride, job->dtype);
    const void *next = as_offset(from, job->stride, job->dtype);
    return job->dtype == AS_BF16 ? rotate_chunks(to, from, next, job->chunks, AS_BF16)
                                 : rotate_chunks(to, from, next, job->chunks, AS_F32);
}

/* `lanes`, which has its values before `part`, with the lowest bits of `bits` as that one. */
AS_INLINE as_uvec with_value(as_uvec lanes, as_uvec bits, int part) {
    if (part == 0) return bits;
#if AS_X86 && AS_LANES == 16 && defined(__AVX512BW__)
    if (LANE_VALUES == 4) {
        as_ivec lowest_bytes = (as_lane_index() & 3) * 0x04040404;
        __asm__("vpshufb %2, %1, %0%{%3%}" : "+v"(lanes) : "v"(bits), "v"(lowest_bytes), "Yk"(0x1111111111111111u << part));
        return lanes;
    }
#endif
    return (lanes & ((1u << part * VALUE_BITS) - 1)) | bits << part * VALUE_BITS;
}

/* A lane takes values that are not neighbours, which is the same for both operands. Returns what the weights' bias adds
   to a sum of these tokens. */
AS_INLINE int32_t round_row(int32_t *to, int64_t chunk_step, const as_vec *x, int64_t chunks, float factor,
                            int is_weight) {
    as_ivec excess = {0}, bias = (as_ivec)((as_uvec){0} + 0x80808080u);
    float rounder = ROUNDER + (IS_BIASED && is_weight ? 128 : 0);
    for (; chunks--; x += VECTORS, to += chunk_step)
        AS_UNROLL for (int i = 0; i < LANE_VECTORS; i++) {
            as_uvec lanes = {0};
            AS_UNROLL for (int part = 0; part < LANE_VALUES; part++)
                lanes = with_value(lanes, (as_uvec)(x[i + part * LANE_VECTORS] * factor + rounder), part);
            ((as_uvec *)to)[i] = lanes;
            if (IS_BIASED && !is_weight) excess = add_dot(excess, bias, (as_ivec)lanes);
        }
    return (int32_t)as_sum_lanes(__builtin_convertvector(excess, as_vec)); /* exact: 128 times a number below 2^24 */
}
