/* The one inner product loop that matmul, convolution and attention all spend their time in.

   It multiplies *bands* by a *panel*. A panel is [depth][AS_PANEL] floats. A band is AS_BAND rows, with the depth
   rounded up to whole vectors and stored as [vector][row][lane]: it needs no transposing, and is read front to back. */
#ifndef AS_MULTIPLY_H
#define AS_MULTIPLY_H

#include "fetch.h"

#pragma GCC visibility push(hidden)

/* The sums take 12 of 16 vector registers, or 24 of 32. */
#if AS_LANES == 16 || defined(__aarch64__)
#define AS_PANEL_VECTORS 4
#else
#define AS_PANEL_VECTORS 2
#endif
enum { AS_BAND = 6, AS_PANEL = AS_PANEL_VECTORS * AS_LANES, AS_CHUNK = AS_BAND * AS_LANES, AS_FETCH_DEPTH = 16 };

/* Whether one instruction multiplies two bfloat16s by two others and adds both products to a float. */
#if defined(__AVX512BF16__) && AS_X86
#define AS_PAIRS 1
#else
#define AS_PAIRS 0
#endif

/* In assembly on x86, because compilers reorder these into a loop that needs more registers than there are. */
AS_INLINE as_vec as_multiply_add(as_vec sum, as_vec a, as_vec b, int paired) {
#if AS_PAIRS
    if (paired) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
#if AS_X86 && defined(__FMA__)
    if (!paired) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* sums = bands x panel, or += with `add`. Bands and sums have room for `rows` rounded up to whole bands. */
void as_multiply(float *sums, int64_t row_step, int add, const float *bands, int64_t rows, const float *panel,
                 int64_t depth, as_lookahead *ahead);

/* The same where each float is really two bfloat16s. Only with AS_PAIRS. */
void as_multiply_pairs(float *sums, int64_t row_step, int add, const float *bands, int64_t rows, const float *panel,
                       int64_t depth, as_lookahead *ahead);

/* How often either calls as_fetch_some. */
AS_INLINE int64_t as_fetch_calls(int64_t rows, int64_t depth) {
    return as_ceil_div(rows, AS_BAND) * (depth / AS_FETCH_DEPTH);
}

/* Where row `row` of bands of this depth starts. Its vectors are AS_CHUNK apart. */
AS_INLINE int64_t as_band_row(int64_t row, int64_t depth) {
    return row / AS_BAND * AS_BAND * depth + row % AS_BAND * AS_LANES;
}

/* Copy a view into each form, and fill its spare rows or columns with zeros. */
void as_pack_bands(float *bands, const as_view *from, int64_t rows, int64_t depth);
void as_pack_panel(float *panel, const as_view *from, int64_t depth, int64_t cols);

#pragma GCC visibility pop

#endif
