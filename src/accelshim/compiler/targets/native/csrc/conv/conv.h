/* What the two forms of convolution share. */
#pragma once

#include "block.h"

#pragma GCC visibility push(hidden)

/* A run of pixels along one row of the upsampled image. It may reach into the padding, where coordinates are outside.
 */
typedef struct {
    int64_t item, y, x, count;
} as_pixels;

/* Row y of an image of x, as pixels by channels. */
AS_INLINE as_view as_image_row(const as_conv_args *args, int64_t item, int64_t y) {
    const as_tensor4 *x = &args->x;
    return (as_view){as_offset(x->data, item * x->strides[0] + y * x->strides[2], x->dtype), x->dtype, x->strides[3],
                     x->strides[1]};
}

/* Some channels of these pixels as the convolution sees them: normalized, activated, upsampled and padded.
   Each pixel is written as whole vectors, `step` floats after the one before. */
void as_read_pixels(float *to, int64_t step, const as_conv_args *args, as_pixels run, int64_t channel,
                    int64_t channels);

/* The Winograd form, for a weight that is dense in torch's order or channels last. */
int as_winograd_suits(const as_conv_args *args), as_winograd_wins(const as_conv_args *args);
int64_t as_winograd_bytes(const as_conv_args *args, int64_t threads);
void as_winograd(const as_team *team, const as_conv_args *args);

#pragma GCC visibility pop
