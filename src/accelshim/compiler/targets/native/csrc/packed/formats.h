/* How each format's bytes are read. compiler/program/formats.py has its record, and the same layout as a table.

   Most formats give a value as scale * (code - zero) - min. For those, as_codes_NAME gives the codes of one run of a
   block, and as_scales_NAME the scale and the min of each group of the block. The others have as_values_NAME, which
   gives a run's values. */
#pragma once

#include "packed/bytes.h"

typedef struct {
    _Alignas(AS_LINE) float scales[16], mins[16];
} as_groups;

/* to[i] = factor * (bytes[i] - zero) for the first `count` of some signed bytes. It may write up to 16. */
AS_INLINE void as_scale_groups(float *to, float factor, const void *bytes, int count, int zero) {
    AS_UNROLL for (int i = 0; i < count; i += AS_LANES)
        as_store(to + i, factor * (as_bytes_to_floats((const char *)bytes + i) - (float)zero));
}

/* The same for just eight, and no zero. */
AS_INLINE void as_scale_eight(float *to, float factor, const void *bytes) {
#if AS_X86
    typedef float eight __attribute__((vector_size(32), may_alias));
    eight x;
    __asm__("vpmovsxbd %1, %0; vcvtdq2ps %0, %0" : "=x"(x) : "m"(*(const uint8_t(*)[8])bytes));
    *(eight *)to = factor * x;
#else
    for (int i = 0; i < 8; i++) to[i] = factor * ((const int8_t *)bytes)[i];
#endif
}

AS_INLINE float as_last_half(const uint8_t *p) { return as_from_f16(AS_LOAD(uint16_t, p)); }

/* Blocks of 32 */

AS_INLINE void as_scale_first(as_groups *to, const uint8_t *block) { to->scales[0] = as_half_at(block); }
AS_INLINE void as_scale_and_offset(as_groups *to, const uint8_t *block) {
    to->scales[0] = as_half_at(block), to->mins[0] = -as_half_at(block + 2);
}
AS_INLINE as_bytes as_nonlinear(as_bytes codes) {
    static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return as_look_up(as_load_twice((const uint8_t *)levels), codes);
}

#define as_scales_q4_0 as_scale_first
AS_INLINE as_bytes as_codes_q4_0(const uint8_t *block, int run) { return as_nibbles(block + 2); }

#define as_scales_q4_1 as_scale_and_offset
AS_INLINE as_bytes as_codes_q4_1(const uint8_t *block, int run) { return as_nibbles(block + 4); }

#define as_scales_q5_0 as_scale_first
AS_INLINE as_bytes as_codes_q5_0(const uint8_t *block, int run) {
    return as_nibbles(block + 6) | as_fifth_bits(block + 2);
}

#define as_scales_q5_1 as_scale_and_offset
AS_INLINE as_bytes as_codes_q5_1(const uint8_t *block, int run) {
    return as_nibbles(block + 8) | as_fifth_bits(block + 4);
}

#define as_scales_q8_0 as_scale_first
AS_INLINE as_bytes as_codes_q8_0(const uint8_t *block, int run) { return as_load_bytes(block + 2); }

#define as_scales_iq4_nl as_scale_first
AS_INLINE as_bytes as_codes_iq4_nl(const uint8_t *block, int run) { return as_nonlinear(as_nibbles(block + 2)); }

/* Blocks of 256 */

AS_INLINE as_bytes as_crumbs(const uint8_t *p, int run, int place) {
    return as_bits_at(as_load_bytes(p + run / 4 * 32), run % 4 * 2, 2, place);
}

AS_INLINE void as_scales_q2_k(as_groups *to, const uint8_t *block) {
    as_bytes both = as_nibbles(block);
    as_scale_groups(to->scales, as_last_half(block + 80), &both, 16, 0);
    as_scale_groups(to->mins, as_last_half(block + 82), (const char *)&both + 16, 16, 0);
}
AS_INLINE as_bytes as_codes_q2_k(const uint8_t *block, int run) { return as_crumbs(block + 16, run, 0); }

AS_INLINE void as_scales_q3_k(as_groups *to, const uint8_t *block) {
    uint32_t first = AS_LOAD(uint32_t, block + 96), second = AS_LOAD(uint32_t, block + 100);
    as_words low = (as_words){first, second, first >> 4, second >> 4} & 0x0f0f0f0f;
    as_words high = ((as_words){0} + AS_LOAD(uint32_t, block + 104)) >> (as_words){0, 2, 4, 6} & 0x03030303;
    as_words scales = low | high << 4;
    as_scale_groups(to->scales, as_last_half(block + 108), &scales, 16, 32);
}
AS_INLINE as_bytes as_codes_q3_k(const uint8_t *block, int run) {
    return as_crumbs(block + 32, run, 0) | as_bits_at(as_load_bytes(block), run, 1, 2);
}

/* Eight scales and eight mins of 6 bits. The last four of each borrow the top two bits of the first four's bytes. */
AS_INLINE void as_scales_q4_k(as_groups *to, const uint8_t *block) {
    typedef uint32_t four __attribute__((vector_size(16)));
    four x = AS_LOAD(four, block); /* the two factors, the first scales, the first mins, and the rest */
    four low = (four){x[1], x[3], x[2], x[3]} >> (four){0, 0, 0, 4} & (four){0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f};
    four both = low | ((four){x[1], x[1], x[2], x[2]} >> 2 & (four){0, 0x30303030, 0, 0x30303030});
    as_scale_eight(to->scales, as_half_at(block), &both);
    as_scale_eight(to->mins, as_half_at(block + 2), (const char *)&both + 8);
}
AS_INLINE as_bytes as_codes_q4_k(const uint8_t *block, int run) {
    return as_bits(as_load_bytes(block + 16 + run / 2 * 32), run % 2 * 4, 4);
}

#define as_scales_q5_k as_scales_q4_k
AS_INLINE as_bytes as_codes_q5_k(const uint8_t *block, int run) {
    return as_codes_q4_k(block + 32, run) | as_bits_at(as_load_bytes(block + 16), run, 1, 4);
}

AS_INLINE void as_scales_q6_k(as_groups *to, const uint8_t *block) {
    as_scale_groups(to->scales, as_last_half(block + 208), block + 192, 16, 0);
}
AS_INLINE as_bytes as_codes_q6_k(const uint8_t *block, int run) {
    as_bytes low = as_bits(as_load_bytes(block + run / 4 * 64 + run % 2 * 32), run / 2 % 2 * 4, 4);
    return low | as_crumbs(block + 128, run, 4);
}

AS_INLINE void as_scales_iq4_xs(as_groups *to, const uint8_t *block) {
    uint32_t high = AS_LOAD(uint16_t, block + 2), low = AS_LOAD(uint32_t, block + 4);
    AS_UNROLL for (int i = 0; i < 8; i++)
        to->scales[i] = as_half_at(block) * (float)((int)((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) - 32);
}
AS_INLINE as_bytes as_codes_iq4_xs(const uint8_t *block, int run) {
    return as_nonlinear(as_nibbles(block + 8 + 16 * run));
}

/* Formats without scales of their own. A block is one run here. */

AS_INLINE void as_scales_int8(as_groups *to, const uint8_t *block) { to->scales[0] = 1; }
AS_INLINE as_bytes as_codes_int8(const uint8_t *block, int run) { return as_load_bytes(block); }

AS_INLINE as_shorts as_bytes_to_shorts(const uint8_t *p) {
#if AS_X86
    as_shorts x;
    __asm__("vpmovsxbw %1, %0" : "=x"(x) : "m"(*(const as_half_bytes *)p));
    return x;
#else
    return __builtin_convertvector(*(const as_signed_half_bytes *)p, as_shorts);
#endif
}

/* It is the upper byte of a float16. */
AS_INLINE void as_values_float8_e5m2(as_vec *to, const uint8_t *block) {
    as_shorts halves[2] = {as_bytes_to_shorts(block) << 8, as_bytes_to_shorts(block + 16) << 8};
    AS_UNROLL for (int i = 0; i < AS_RUN / AS_LANES; i++) to[i] = as_read_float16(halves, i * AS_LANES);
}

/* Its bits, one place lower, are a float16 that is 256 times too small. All ones is NaN: that carries into bit 14. */
AS_INLINE void as_values_float8_e4m3fn(as_vec *to, const uint8_t *block) {
    as_shorts halves[2];
    AS_UNROLL for (int i = 0; i < 2; i++) {
        as_shorts bits = as_bytes_to_shorts(block + 16 * i) << 7 & 0xbf80;
        halves[i] = bits | ((bits + 0x80) & 0x4000);
    }
    AS_UNROLL for (int i = 0; i < AS_RUN / AS_LANES; i++) to[i] = as_read_float16(halves, i * AS_LANES) * 256;
}

AS_INLINE as_vec as_nf4_levels(as_ivec codes) {
    static const float levels[16] = {
        -1.0f, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f, -0.0910500363f, 0.0f,
        0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f, 0.440709829f, 0.562617004f, 0.722956836f, 1.0f};
    as_vec x;
#if AS_X86
    __asm__("vpermps %2, %1, %0" : "=v"(x) : "v"(codes), "v"(as_load(levels)));
#if AS_LANES == 8
    as_vec upper;
    __asm__("vpermps %2, %1, %0" : "=x"(upper) : "x"(codes), "x"(as_load(levels + 8)));
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(x) : "x"(x), "x"(upper), "x"(codes << 28));
#endif
#else
    AS_UNROLL for (int i = 0; i < AS_LANES; i++) x[i] = levels[codes[i]];
#endif
    return x;
}

/* A byte's high half comes first. */
AS_INLINE void as_values_nf4(as_vec *to, const uint8_t *block) {
    as_shorts bytes = as_bytes_to_shorts(block), codes = (bytes >> 4 & 15) | (bytes & 15) << 8;
    AS_UNROLL for (int i = 0; i < AS_RUN / AS_LANES; i++)
        to[i] = as_nf4_levels(as_widen_bytes((const char *)&codes + i * AS_LANES));
}
