/* The one inner product loop that matmul, convolution and attention all spend their time in.

   It multiplies *bands* by a *panel*. A panel is [depth][AS_PANEL] floats, small enough to stay in the first-level
   cache. A band is AS_BAND rows, stored as [depth / AS_LANES][AS_BAND][AS_LANES]: it is written with whole vectors, needs
   no transposing, and is read front to back. It has room for a depth rounded up to whole vectors. */
#ifndef AS_MULTIPLY_H
#define AS_MULTIPLY_H

#include "block.h"

#pragma GCC visibility push(hidden)

/* The sums take 12 of 16 vector registers, or 24 of 32. */
#if AS_LANES == 16 || defined(__aarch64__)
#define AS_PANEL_VECTORS 4
#else
#define AS_PANEL_VECTORS 2
#endif
enum { AS_BAND = 6, AS_PANEL = AS_PANEL_VECTORS * AS_LANES, AS_CHUNK = AS_BAND * AS_LANES, AS_LINE = 64 };

/* Memory that will be needed next, which the product loop fetches a few lines at a time while it computes. */
typedef struct {
    uintptr_t next, run_end;
    int64_t run_bytes, stride, lines, lines_per_chunk;
} as_lookahead;

/* Spreads the fetching of a view's first rows x cols over `chunks` chunks of bands. */
as_lookahead as_look_ahead(const as_view *view, int64_t rows, int64_t cols, int64_t chunks);

AS_INLINE void as_fetch_some(as_lookahead *ahead) {
    for (int64_t i = as_min(ahead->lines_per_chunk, ahead->lines); i > 0; i--, ahead->lines--) {
        __builtin_prefetch((const void *)ahead->next, 0, 2);
        ahead->next += AS_LINE;
        if (ahead->next == ahead->run_end) {
            ahead->run_end += ahead->stride;
            ahead->next = ahead->run_end - ahead->run_bytes;
        }
    }
}

/* sums = bands x panel, or += with `add`. Bands and sums have room for `rows` rounded up to whole bands. */
void as_multiply(float *sums, int64_t row_step, int add, const float *bands, int64_t rows, const float *panel,
                 int64_t depth, as_lookahead *ahead);

/* Where row `row` of bands of this depth starts. Its vectors are AS_CHUNK apart. */
AS_INLINE int64_t as_band_row(int64_t row, int64_t depth) {
    return row / AS_BAND * AS_BAND * depth + row % AS_BAND * AS_LANES;
}

/* Copy a view into each form, and fill the form up with zeros. */
void as_pack_bands(float *bands, const as_view *from, int64_t rows, int64_t depth);
void as_pack_panel(float *panel, const as_view *from, int64_t depth, int64_t cols);

#pragma GCC visibility pop

#endif
