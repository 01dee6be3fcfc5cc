/* The GEMM microkernel, in which matmul, convolution and attention all spend their time.

   It multiplies an A panel of AS_MR rows by a packed B panel, which is [depth][AS_NR] floats. A's elements are
   broadcast one at a time, so its rows need no transposing and may be read unpacked. A packed A panel is quicker to
   read: it is [vector][row][lane], with the depth rounded up to whole vectors. */
#pragma once

#include "prefetch.h"

#pragma GCC visibility push(hidden)

/* The sums take 12 of 16 vector registers, or 24 of 32. */
#if AS_LANES == 16 || defined(__aarch64__)
#define AS_NR_VECTORS 4
#else
#define AS_NR_VECTORS 2
#endif
enum { AS_MR = 6, AS_NR = AS_NR_VECTORS * AS_LANES, AS_CHUNK = AS_MR * AS_LANES, AS_PREFETCH_DEPTH = 16 };

/* The bytes in one core's first two levels of data cache. */
extern int64_t as_l1_bytes, as_l2_bytes;

/* How deep a slice of a product is. With AVX-512, a B panel is too wide for the first-level cache at any useful depth,
   and takes a seventh of the second. A narrower one takes half of the first. */
AS_INLINE int64_t as_gemm_depth(void) {
    return AS_LANES == 16 ? AS_CLAMP(as_l2_bytes / 7 / (4 * AS_NR), 256, 768) / 64 * 64
                          : AS_CLAMP(as_l1_bytes / 2 / (4 * AS_NR), 128, 512) / 64 * 64;
}

/* Whether one instruction multiplies two bfloat16s by two others and adds both products to a float. Both x86's
   and Arm's take subnormal numbers for 0. Arm's rounds its sums to odd, which has no bias, and at most twice the error
   of rounding to the nearest float. */
#ifndef AS_PAIRS
#if (defined(__AVX512BF16__) && AS_X86) || defined(AS_BFDOT)
#define AS_PAIRS 1
#else
#define AS_PAIRS 0
#endif
#endif

/* In assembly on x86, because compilers reorder these into a loop that needs more registers than there are. */
AS_INLINE as_vec as_multiply_add(as_vec sum, as_vec a, as_vec b, int paired) {
#if AS_PAIRS && defined(__AVX512BF16__)
    if (paired) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif AS_PAIRS && defined(AS_BFDOT)
    if (paired) {
        __asm__(".arch armv8.2-a+bf16\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
        return sum;
    }
#elif AS_PAIRS /* so that tests reach the paired paths on any CPU */
    as_uvec x = (as_uvec)a, y = (as_uvec)b;
    if (paired) return sum + (as_vec)(x << 16) * (as_vec)(y << 16) + (as_vec)(x >> 16 << 16) * (as_vec)(y >> 16 << 16);
#endif
#if AS_X86 && defined(__FMA__)
    if (!paired) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* [count, depth] rows and a B panel. With `paired`, which needs AS_PAIRS, each float of both is really two
   bfloat16s. */
typedef struct {
    const void *rows;
    const float *panel;
    int64_t count, depth, paired;
} as_factors;

/* sums = the product, or += with `add`. The rows are packed A panels. Sums have room for whole A panels. */
void as_multiply(float *sums, int64_t row_step, int add, const as_factors *factors, as_lookahead *ahead);

/* The same for rows that are `step` floats apart, and for the vectors of the panel that hold its first `cols`. */
void as_multiply_unpacked(float *sums, int64_t row_step, int add, const as_factors *factors, int64_t step, int64_t cols,
                          as_lookahead *ahead);

/* About how often either calls as_prefetch_some. */
AS_INLINE int64_t as_prefetch_calls(int64_t rows, int64_t depth) {
    return as_ceil_div(rows, AS_MR) * (depth / AS_PREFETCH_DEPTH);
}

/* Where row `row` of packed A panels of this depth starts. Its vectors are AS_CHUNK apart. */
AS_INLINE int64_t as_a_row(int64_t row, int64_t depth) {
    return row / AS_MR * AS_MR * depth + row % AS_MR * AS_LANES;
}

/* Pack a view into A panels or into a B panel, and fill its spare rows or columns with zeros. */
void as_pack_a(float *a_panels, const as_view *from, int64_t rows, int64_t depth);
void as_pack_b(float *panel, const as_view *from, int64_t depth, int64_t cols);

/* Whether a view is bfloat16s that lie two by two along its rows, and the same memory as floats that each hold a pair.
   Copying and transposing only move bits, so a pair goes through them as one float. A row's length must be even. */
AS_INLINE int as_holds_pairs(const as_view *view) {
    return AS_PAIRS && view->dtype == AS_BF16 && view->col_stride == 1 && view->row_stride % 2 == 0;
}
AS_INLINE as_view as_pairs_of(as_view view) { return (as_view){view.data, AS_F32, view.row_stride / 2, 1}; }

#pragma GCC visibility pop
