/* The dot product that the templates in this folder are built on. Whoever includes one of those first defines AS_NAME,
   the function that it makes, and AS_DOT, one of the instructions below. They are named in assembly, so the compiler
   needs no flag for them. For the tests, the same sums are made portably on a CPU of another family or width, and
   with AS_PORTABLE_DOT. */
#pragma once

#include "int8/int8.h"

#define AS_DOT_AVX512VNNI 1
#define AS_DOT_AVXVNNI 2
#define AS_DOT_DOTPROD 3    /* Arm's */
#define AS_DOT_AVX2 4       /* multiplies 16-bit numbers, which is right for any operands */
#define AS_DOT_SHORT_SUMS 5 /* AVX2 again, on bytes. Twice as fast, but its sums have 16 bits: see short_sums.h */

/* x86 takes one side's bytes as unsigned, so weights are stored with 128 added. The tokens' offsets take that off. */
enum {
    HAS_SHORT_SUMS = AS_DOT == AS_DOT_SHORT_SUMS,
    IS_BIASED = AS_DOT == AS_DOT_AVX512VNNI || AS_DOT == AS_DOT_AVXVNNI || HAS_SHORT_SUMS,
    LANE_VALUES = AS_DOT == AS_DOT_AVX2 ? 2 : 4,
    VALUE_BITS = 32 / LANE_VALUES,
    CHUNK_LANES = AS_ROTATED / LANE_VALUES,
};

typedef uint16_t as_halves __attribute__((vector_size(4 * AS_LANES))); /* each lane as two 16-bit numbers */

/* Each lane of `sum` gains the products of its values; with short sums, each half of a lane does. Volatile keeps
   compilers from reordering a tile into a loop that needs more registers than there are. */
AS_INLINE as_ivec add_dot(as_ivec sum, as_ivec weights, as_ivec tokens) {
#if AS_X86 && AS_DOT == AS_DOT_AVX512VNNI && AS_LANES == 16 && !defined(AS_PORTABLE_DOT)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(tokens));
#elif AS_X86 && AS_DOT == AS_DOT_AVXVNNI && AS_LANES == 8 && !defined(AS_PORTABLE_DOT)
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(tokens));
#elif AS_X86 && AS_DOT == AS_DOT_AVX2
    as_ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(tokens));
#elif AS_X86 && AS_DOT == AS_DOT_SHORT_SUMS
    as_ivec products;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(tokens));
#elif AS_DOT == AS_DOT_SHORT_SUMS
    as_halves w = (as_halves)weights, t = (as_halves)tokens ^ 0x8080;
    sum = (as_ivec)((as_halves)sum + (w & 255) * ((t & 255) - 128) + (w >> 8) * ((t >> 8) - 128));
#elif defined(__aarch64__) && AS_DOT == AS_DOT_DOTPROD && AS_LANES == 4
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(tokens));
#else
    AS_UNROLL for (int shift = 0; shift < 32; shift += VALUE_BITS) {
        as_uvec w = (as_uvec)weights << shift;
        as_ivec token = (as_ivec)((as_uvec)tokens << shift) >> (32 - VALUE_BITS);
        sum += token * (IS_BIASED ? (as_ivec)(w >> (32 - VALUE_BITS)) : (as_ivec)w >> (32 - VALUE_BITS));
    }
#endif
    return sum;
}

/* The sum of each lane's two short sums, each times the same half of `multipliers`, which are positive. */
AS_INLINE as_ivec widened(as_ivec sums, as_ivec multipliers) {
#if AS_X86
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(sums) : "v"(multipliers));
    return sums;
#else
    return ((as_ivec)((as_uvec)sums << 16) >> 16) * (multipliers & 0xffff) + (sums >> 16) * (multipliers >> 16);
#endif
}
