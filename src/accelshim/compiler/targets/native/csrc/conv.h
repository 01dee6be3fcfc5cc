/* What the two forms of convolution share. */
#ifndef AS_CONV_H
#define AS_CONV_H

#include "block.h"

#pragma GCC visibility push(hidden)

/* A run of pixels along one row of the upsampled image. It may reach into the padding, where coordinates are outside. */
typedef struct {
    int64_t item, y, x, count;
} as_pixels;

/* Some channels of these pixels as the convolution sees them: normalized, activated, upsampled and padded.
   Each pixel is written as whole vectors, `step` floats after the one before. */
void as_read_pixels(float *to, int64_t step, const as_conv_args *args, as_pixels run, int64_t channel, int64_t channels);

#pragma GCC visibility pop

#endif
