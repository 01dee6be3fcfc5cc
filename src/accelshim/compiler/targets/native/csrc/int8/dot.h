/* The dot product of bytes. Each 32-bit lane of a vector holds four of them, and gains the sum of four products.

   The instruction sets differ in one thing: VNNI takes one operand as unsigned. So that operand is stored with
   AS_BYTE_BIAS added, which is 0 elsewhere, and the caller takes AS_BYTE_BIAS times the other's sum off the result.
   The bytes' values are -127 to 127. The sums are exact, and the same on every CPU. */
#pragma once

#include "vec.h"

#if AS_X86 && defined(__AVX512VNNI__) && (AS_LANES == 16 || defined(__AVX512VL__))
#define AS_VNNI "vpdpbusd"
#elif AS_X86 && AS_LANES == 8 && defined(__AVXVNNI__)
#define AS_VNNI "%{vex%} vpdpbusd"
#endif

#ifdef AS_VNNI
#define AS_BYTE_BIAS 128
#else
#define AS_BYTE_BIAS 0
#endif

/* In assembly, because with the intrinsics compilers copy each sum from one register to another. */
AS_INLINE as_ivec as_dot_bytes(as_ivec sum, as_ivec biased, as_ivec plain) {
#if defined(AS_VNNI)
    __asm__ volatile(AS_VNNI " %2, %1, %0" : "+v"(sum) : "v"(biased), "v"(plain));
#elif AS_X86 && AS_LANES == 8
    /* vpmaddubsw adds two products in 16 bits. They fit if the unsigned side is a magnitude, so its sign moves over. */
    as_ivec magnitudes, products, ones = (as_ivec){0} + 0x10001;
    __asm__("vpabsb %1, %0" : "=x"(magnitudes) : "x"(plain));
    __asm__ volatile("vpsignb %3, %2, %1; vpmaddubsw %1, %4, %1; vpmaddwd %5, %1, %1; vpaddd %1, %0, %0"
                     : "+x"(sum), "=&x"(products)
                     : "x"(biased), "x"(plain), "x"(magnitudes), "x"(ones));
#elif defined(__ARM_FEATURE_DOTPROD) && AS_LANES == 4
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(biased), "w"(plain));
#else
#error "This CPU has no dot product of bytes. cpu.byte_dot_product says which have."
#endif
    return sum;
}
