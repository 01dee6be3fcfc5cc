/* Vectors of AS_LANES floats, for the kernels and the loops: loads, stores, conversions and shuffles.

   It includes no intrinsics header, which alone takes longer to compile than most of our files. The few instructions
   that compilers do not find by themselves are one line of assembly each, beside the portable form. */
#pragma once

#include "kernels.h"

#ifndef AS_LANES
#if defined(__AVX512F__)
#define AS_LANES 16
#elif defined(__AVX__)
#define AS_LANES 8
#else
#define AS_LANES 4
#endif
#endif

/* True where a vector is one x86 register and AVX2's integer and half-precision instructions apply to it. */
#if defined(__AVX2__) && defined(__F16C__) && (AS_LANES == 8 || (AS_LANES == 16 && defined(__AVX512F__)))
#define AS_X86 1
#else
#define AS_X86 0
#endif
#ifdef __clang__
#define AS_SOURCE "v" /* given the choice, clang always goes through memory */
#else
#define AS_SOURCE "vm"
#endif

#define AS_CLAMP(x, least, most) ((x) < (least) ? (least) : (x) > (most) ? (most) : (x))

#define AS_INLINE static inline __attribute__((always_inline, unused))
#define AS_OUTLINE static __attribute__((noinline, unused))
#ifdef __clang__ /* Given a count, older ones unroll before inlining shows the real count, and leave sums in memory. */
#pragma clang diagnostic ignored "-Wpass-failed"
#define AS_UNROLL _Pragma("clang loop unroll(full)")
#else
#define AS_UNROLL _Pragma("GCC unroll 32")
#endif
#define AS_INFINITY __builtin_inff()

typedef float as_vec __attribute__((vector_size(4 * AS_LANES)));
typedef int32_t as_ivec __attribute__((vector_size(4 * AS_LANES))); /* also what comparisons give: -1 or 0 */
typedef uint32_t as_uvec __attribute__((vector_size(4 * AS_LANES)));
typedef uint16_t as_hvec __attribute__((vector_size(2 * AS_LANES)));
typedef as_vec as_loose_vec __attribute__((aligned(1), may_alias));
typedef as_hvec as_loose_hvec __attribute__((aligned(1), may_alias));

/* AS_EACH_LANE(f) is f(0), f(1), ..., and AS_SHUFFLE takes lane i of its result from lane f(i) of a followed by b. */
#define AS_FOUR_LANES(f, i) f((i)), f((i + 1)), f((i + 2)), f((i + 3))
#if AS_LANES == 4
#define AS_EACH_LANE(f) AS_FOUR_LANES(f, 0)
#elif AS_LANES == 8
#define AS_EACH_LANE(f) AS_FOUR_LANES(f, 0), AS_FOUR_LANES(f, 4)
#else
#define AS_EACH_LANE(f) AS_FOUR_LANES(f, 0), AS_FOUR_LANES(f, 4), AS_FOUR_LANES(f, 8), AS_FOUR_LANES(f, 12)
#endif
#ifdef __clang__
#define AS_SHUFFLE(a, b, f) __builtin_shufflevector(a, b, AS_EACH_LANE(f))
#else
#define AS_SHUFFLE(a, b, f) __builtin_shuffle(a, b, (as_ivec){AS_EACH_LANE(f)})
#endif

AS_INLINE int64_t as_min(int64_t a, int64_t b) { return a < b ? a : b; }
AS_INLINE int64_t as_max(int64_t a, int64_t b) { return a > b ? a : b; }
AS_INLINE int64_t as_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
AS_INLINE int64_t as_round_up(int64_t a, int64_t b) { return as_ceil_div(a, b) * b; }

typedef struct {
    int64_t begin, end;
} as_range;

AS_INLINE as_vec as_splat(float x) { return x - (as_vec){0}; } /* unlike a sum with zero, this keeps -0 and is free */
AS_INLINE as_ivec as_lane_index(void) { return (as_ivec){AS_EACH_LANE(+)}; }
AS_INLINE as_vec as_select(as_ivec mask, as_vec yes, as_vec no) {
    return (as_vec)((mask & (as_ivec)yes) | (~mask & (as_ivec)no));
}
AS_INLINE as_vec as_abs(as_vec x) { return (as_vec)((as_uvec)x & 0x7fffffffu); }

/* a > b ? a : b and a < b ? a : b. A NaN in b comes through and one in a does not. */
AS_INLINE as_vec as_greater(as_vec a, as_vec b) {
#if AS_X86
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), AS_SOURCE(b));
    return a;
#else
    return as_select(a > b, a, b);
#endif
}
AS_INLINE as_vec as_lesser(as_vec a, as_vec b) {
#if AS_X86
    __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), AS_SOURCE(b));
    return a;
#else
    return as_select(a < b, a, b);
#endif
}

/* torch.maximum and torch.minimum: a NaN in either comes through. */
AS_INLINE as_vec as_maximum(as_vec a, as_vec b) { return as_select(a != a, a, as_greater(a, b)); }
AS_INLINE as_vec as_minimum(as_vec a, as_vec b) { return as_select(a != a, a, as_lesser(a, b)); }

/* Half precision. Narrowing rounds to the nearest even. */

AS_INLINE as_uvec as_extend(as_hvec h) {
#if AS_X86 && !defined(__clang__) /* clang finds the instruction, and then reads memory with it */
    as_uvec wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : AS_SOURCE(h));
    return wide;
#else
    return __builtin_convertvector(h, as_uvec);
#endif
}

AS_INLINE as_vec as_widen_bf16(as_hvec h) { return (as_vec)(as_extend(h) << 16); }

AS_INLINE as_uvec as_bf16_bits(as_vec x) {
    as_uvec bits = (as_uvec)x;
    return (as_uvec)as_select(x != x, as_splat(__builtin_nanf("")), (as_vec)(bits + 0x7fff + (bits >> 16 & 1))) >> 16;
}
AS_INLINE as_hvec as_narrow_bf16(as_vec x) { return __builtin_convertvector(as_bf16_bits(x), as_hvec); }

#if AS_X86
AS_INLINE as_vec as_widen_f16(as_hvec h) {
#ifdef __clang__
    typedef __fp16 halves __attribute__((vector_size(sizeof h)));
    return __builtin_convertvector((halves)h, as_vec);
#else
    as_vec x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : AS_SOURCE(h));
    return x;
#endif
}
AS_INLINE as_hvec as_narrow_f16(as_vec x) {
    as_hvec h;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(x));
    return h;
}
#elif defined(__aarch64__) && AS_LANES == 4
AS_INLINE as_vec as_widen_f16(as_hvec h) {
    as_vec x;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(h));
    return x;
}
AS_INLINE as_hvec as_narrow_f16(as_vec x) {
    as_hvec h;
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(x));
    return h;
}
#else
AS_INLINE as_vec as_widen_f16(as_hvec h) {
    as_uvec bits = as_extend(h), magnitude = bits & 0x7fff;
    as_vec subnormal = __builtin_convertvector((as_ivec)magnitude, as_vec) * 0x1p-24f;
    as_uvec rebias = (112u << 23) + ((as_uvec)(magnitude >= 0x7c00) & 112u << 23);
    as_vec x = as_select(magnitude < 0x400, subnormal, (as_vec)((magnitude << 13) + rebias));
    return (as_vec)((as_uvec)x | (bits & 0x8000) << 16);
}
AS_INLINE as_hvec as_narrow_f16(as_vec x) {
    as_vec size = as_abs(x);
    as_uvec bits = (as_uvec)size;
    as_uvec subnormal = (as_uvec)(size + 0.5f) - 0x3f000000u; /* the sum's last bit is worth 2^-24 */
    as_uvec normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    as_uvec special = 0x7c00 | ((as_uvec)(x != x) & 0x200);
    as_vec finite = as_select(size < 0x1p-14f, (as_vec)subnormal, (as_vec)normal);
    as_uvec h = (as_uvec)as_select(size < 65536.0f, finite, (as_vec)special);
    return __builtin_convertvector(h | ((as_uvec)x >> 16 & 0x8000), as_hvec);
}
#endif

/* The float nearest to x that the narrower type holds. */
AS_INLINE as_vec as_round_bf16(as_vec x) { return (as_vec)(as_bf16_bits(x) << 16); }
AS_INLINE as_vec as_round_f16(as_vec x) { return as_widen_f16(as_narrow_f16(x)); }

AS_INLINE float as_from_bf16(uint16_t h) {
    union { uint32_t bits; float value; } x = {(uint32_t)h << 16};
    return x.value;
}
AS_INLINE uint16_t as_to_bf16(float value) {
    union { float value; uint32_t bits; } x = {value};
    return value != value ? 0x7fc0 : (uint16_t)((x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16);
}
AS_INLINE float as_from_f16(uint16_t h) { return as_widen_f16((as_hvec){h})[0]; }
AS_INLINE uint16_t as_to_f16(float x) { return as_narrow_f16(as_splat(x))[0]; }

/* Memory, at any alignment. */
AS_INLINE as_vec as_load(const float *p) { return *(const as_loose_vec *)p; }
AS_INLINE void as_store(float *p, as_vec x) { *(as_loose_vec *)p = x; }

/* Across lanes. */

#define AS_FLIP_1(i) (i ^ 1)
#define AS_FLIP_2(i) (i ^ 2)
#define AS_FLIP_4(i) ((i ^ 4) % AS_LANES)
#define AS_FLIP_8(i) ((i ^ 8) % AS_LANES)

AS_INLINE float as_sum_lanes(as_vec x) {
    if (AS_LANES > 8) x += AS_SHUFFLE(x, x, AS_FLIP_8);
    if (AS_LANES > 4) x += AS_SHUFFLE(x, x, AS_FLIP_4);
    x += AS_SHUFFLE(x, x, AS_FLIP_2);
    return (x + AS_SHUFFLE(x, x, AS_FLIP_1))[0];
}

/* NaN if any lane is. */
AS_INLINE float as_max_lanes(as_vec x) {
    if (AS_LANES > 8) x = as_maximum(x, AS_SHUFFLE(x, x, AS_FLIP_8));
    if (AS_LANES > 4) x = as_maximum(x, AS_SHUFFLE(x, x, AS_FLIP_4));
    x = as_maximum(x, AS_SHUFFLE(x, x, AS_FLIP_2));
    return as_maximum(x, AS_SHUFFLE(x, x, AS_FLIP_1))[0];
}

#define AS_ZIP_LOW(i) (i / 4 * 4 + i % 4 / 2 + i % 2 * AS_LANES)
#define AS_ZIP_HIGH(i) (AS_ZIP_LOW(i) + 2)
#define AS_PAIRS_LOW(i) (i / 4 * 4 + i % 2 + i % 4 / 2 * AS_LANES)
#define AS_PAIRS_HIGH(i) (AS_PAIRS_LOW(i) + 2)
#define AS_QUADS_EVEN(i) (i / 4 * 8 + i % 4)
#define AS_QUADS_ODD(i) ((AS_QUADS_EVEN(i) + 4) % (2 * AS_LANES))

/* Transposes the 4 x 4 blocks that four vectors form side by side. */
AS_INLINE void as_transpose_quads(as_vec v[4]) {
    as_vec a = AS_SHUFFLE(v[0], v[1], AS_ZIP_LOW), b = AS_SHUFFLE(v[0], v[1], AS_ZIP_HIGH);
    as_vec c = AS_SHUFFLE(v[2], v[3], AS_ZIP_LOW), d = AS_SHUFFLE(v[2], v[3], AS_ZIP_HIGH);
    v[0] = AS_SHUFFLE(a, c, AS_PAIRS_LOW), v[1] = AS_SHUFFLE(a, c, AS_PAIRS_HIGH);
    v[2] = AS_SHUFFLE(b, d, AS_PAIRS_LOW), v[3] = AS_SHUFFLE(b, d, AS_PAIRS_HIGH);
}

/* Afterwards v[i][j] is what v[j][i] was. */
AS_INLINE void as_transpose(as_vec v[AS_LANES]) {
    AS_UNROLL for (int i = 0; i < AS_LANES; i += 4) as_transpose_quads(v + i);
    AS_UNROLL for (int round = 4; round < AS_LANES; round *= 2) {
        as_vec w[AS_LANES];
        AS_UNROLL for (int i = 0; i < AS_LANES / 2; i++) {
            as_vec a = v[AS_QUADS_EVEN(i) % AS_LANES], b = v[AS_QUADS_ODD(i) % AS_LANES];
            w[i] = AS_SHUFFLE(a, b, AS_QUADS_EVEN), w[i + AS_LANES / 2] = AS_SHUFFLE(a, b, AS_QUADS_ODD);
        }
        AS_UNROLL for (int i = 0; i < AS_LANES; i++) v[i] = w[i];
    }
}
