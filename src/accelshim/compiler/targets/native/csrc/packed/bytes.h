/* Vectors of 32 bytes, which hold the codes of one run whatever the CPU's own width is. */
#pragma once

#include "packed/packed.h"

#pragma GCC diagnostic ignored "-Wpsabi" /* how they would be passed, were any of these functions not inlined */

typedef uint8_t as_bytes __attribute__((vector_size(32)));
typedef uint16_t as_shorts __attribute__((vector_size(32)));
typedef uint32_t as_words __attribute__((vector_size(32)));
typedef uint64_t as_longs __attribute__((vector_size(32)));
typedef uint8_t as_half_bytes __attribute__((vector_size(16), aligned(1), may_alias));
typedef int8_t as_signed_half_bytes __attribute__((vector_size(16), aligned(1), may_alias));

#define AS_LOAD(type, p) ({ type loaded; __builtin_memcpy(&loaded, p, sizeof loaded); loaded; })

AS_INLINE as_bytes as_load_bytes(const uint8_t *p) {
    typedef as_bytes loose __attribute__((aligned(1), may_alias));
    return *(const loose *)p;
}

/* 16 bytes, twice. */
AS_INLINE as_bytes as_load_twice(const uint8_t *p) {
#if AS_X86
    as_bytes x;
    __asm__("vbroadcasti128 %1, %0" : "=x"(x) : "m"(*(const as_half_bytes *)p));
    return x;
#else
    uint64_t low = AS_LOAD(uint64_t, p), high = AS_LOAD(uint64_t, p + 8);
    return (as_bytes)(as_longs){low, high, low, high};
#endif
}

/* `width` bits of each byte, from bit `shift` up. */
AS_INLINE as_bytes as_bits(as_bytes x, int shift, int width) {
    return (as_bytes)((as_shorts)x >> shift) & (uint8_t)((1 << width) - 1);
}

/* The same bits, moved to start at bit `place`. */
AS_INLINE as_bytes as_bits_at(as_bytes x, int shift, int width, int place) {
    as_shorts moved = shift > place ? (as_shorts)x >> (shift - place) : (as_shorts)x << (place - shift);
    return (as_bytes)moved & (uint8_t)(((1 << width) - 1) << place);
}

/* The low halves of 16 bytes, and then their high halves. */
AS_INLINE as_bytes as_nibbles(const uint8_t *p) {
    return (as_bytes)((as_words)as_load_twice(p) >> (as_words){0, 0, 0, 0, 4, 4, 4, 4}) & 15;
}

/* table[index] for indices below 16. Each half of the result looks in its own half of the table. */
AS_INLINE as_bytes as_look_up(as_bytes table, as_bytes index) {
#if AS_X86
    __asm__("vpshufb %2, %1, %0" : "=x"(table) : "x"(table), "x"(index));
    return table;
#elif defined(__aarch64__)
    union { as_bytes whole; as_half_bytes halves[2]; } t = {table}, x = {index};
    for (int i = 0; i < 2; i++)
        __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(x.halves[i]) : "w"(t.halves[i]), "w"(x.halves[i]));
    return x.whole;
#else
    for (int i = 0; i < 32; i++) index[i] = table[(i & 16) + index[i]];
    return index;
#endif
}

/* Byte i is 16 if bit i of these four bytes is set, and else 0. */
AS_INLINE as_bytes as_fifth_bits(const uint8_t *p) {
    const uint64_t each = 0x0101010101010101u;
    as_bytes spread = as_look_up((as_bytes)((as_words){0} + AS_LOAD(uint32_t, p)),
                                 (as_bytes)(as_longs){0, each, 2 * each, 3 * each});
    as_bytes bit = (as_bytes)((as_longs){0} + 0x8040201008040201u);
    return (as_bytes)((spread & bit) == bit) & 16;
}

/* AS_LANES signed bytes. */
AS_INLINE as_ivec as_widen_bytes(const void *p) {
    typedef int8_t narrow __attribute__((vector_size(AS_LANES), aligned(1), may_alias));
#if AS_X86
    as_ivec x;
    __asm__("vpmovsxbd %1, %0" : "=v"(x) : "m"(*(const narrow *)p));
    return x;
#else
    return __builtin_convertvector(*(const narrow *)p, as_ivec);
#endif
}

AS_INLINE as_vec as_bytes_to_floats(const void *p) { return __builtin_convertvector(as_widen_bytes(p), as_vec); }

/* The float16 at p. The 6 bytes after it must be readable. */
AS_INLINE float as_half_at(const uint8_t *p) {
#if AS_X86
    float x __attribute__((vector_size(16)));
    __asm__("vcvtph2ps %1, %0" : "=x"(x) : "m"(*(const uint8_t(*)[8])p));
    return x[0];
#else
    return as_from_f16(AS_LOAD(uint16_t, p));
#endif
}
