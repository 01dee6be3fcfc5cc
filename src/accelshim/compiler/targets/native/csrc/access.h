/* Stores, and loads that are strided or shorter than a vector. What is stored is AS_F32, AS_BF16 or AS_F16. */
#pragma once

#include "weight_formats.h"

AS_INLINE void as_put(void *p, int64_t i, int64_t dtype, float x) {
    if (dtype == AS_F32) ((float *)p)[i] = x;
    else ((uint16_t *)p)[i] = dtype == AS_BF16 ? as_to_bf16(x) : as_to_f16(x);
}
AS_INLINE void as_write(void *p, int64_t i, int64_t dtype, as_vec x) {
    if (dtype == AS_F32) as_store((float *)p + i, x);
    else *(as_loose_hvec *)((uint16_t *)p + i) = dtype == AS_BF16 ? as_narrow_bf16(x) : as_narrow_f16(x);
}

/* Elements i, i + stride, ... of p, `count` of them. The other lanes read as 0. */
AS_OUTLINE as_vec as_gather(const void *p, int64_t i, int64_t stride, int64_t count, int64_t dtype) {
    as_vec x = {0};
#if AS_X86 && AS_LANES == 16
    if (stride == 1 && dtype == AS_F32) {
        uint16_t mask = (uint16_t)((1u << as_max(count, 0)) - 1);
        __asm__("vmovups (%1), %0%{%2%}%{z%}" : "=v"(x) : "r"((const float *)p + i), "Yk"(mask) : "memory");
        return x;
    }
#if defined(__AVX512VL__) && defined(__AVX512BW__)
    if (stride == 1 && dtype <= AS_F16) { /* the two half types */
        uint16_t mask = (uint16_t)((1u << as_max(count, 0)) - 1);
        as_hvec h;
        __asm__("vmovdqu16 (%1), %0%{%2%}%{z%}" : "=v"(h) : "r"((const uint16_t *)p + i), "Yk"(mask) : "memory");
        return dtype == AS_BF16 ? as_widen_bf16(h) : as_widen_f16(h);
    }
#endif
#endif
    for (int64_t lane = 0; lane < count; lane++) x[lane] = as_get(p, i + lane * stride, dtype);
    return x;
}
AS_OUTLINE void as_scatter(void *p, int64_t i, int64_t stride, int64_t count, int64_t dtype, as_vec x) {
#if AS_X86 && AS_LANES == 16
    if (stride == 1 && dtype == AS_F32) {
        uint16_t mask = (uint16_t)((1u << as_max(count, 0)) - 1);
        __asm__ volatile("vmovups %0, (%1)%{%2%}" : : "v"(x), "r"((float *)p + i), "Yk"(mask) : "memory");
        return;
    }
#if defined(__AVX512VL__) && defined(__AVX512BW__)
    if (stride == 1) {
        uint16_t mask = (uint16_t)((1u << as_max(count, 0)) - 1);
        as_hvec h = dtype == AS_BF16 ? as_narrow_bf16(x) : as_narrow_f16(x);
        __asm__ volatile("vmovdqu16 %0, (%1)%{%2%}" : : "v"(h), "r"((uint16_t *)p + i), "Yk"(mask) : "memory");
        return;
    }
#endif
#endif
    for (int64_t lane = 0; lane < count; lane++) as_put(p, i + lane * stride, dtype, x[lane]);
}

/* as_read and as_write of the first `count` lanes. A count above AS_LANES means all of them. */
AS_INLINE as_vec as_read_part(const void *p, int64_t i, int64_t count, int64_t dtype) {
    return __builtin_expect(count >= AS_LANES, 1) ? as_read(p, i, dtype) : as_gather(p, i, 1, count, dtype);
}
AS_INLINE void as_write_part(void *p, int64_t i, int64_t count, int64_t dtype, as_vec x) {
    if (__builtin_expect(count >= AS_LANES, 1)) as_write(p, i, dtype, x);
    else as_scatter(p, i, 1, count, dtype, x);
}
