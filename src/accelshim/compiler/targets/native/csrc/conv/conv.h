/* What the two forms of convolution share. */
#pragma once

#include "block.h"
#include "team/team.h"

#pragma GCC visibility push(hidden)

/* A run of pixels along one row of the upsampled image. It may reach into the padding, where coordinates are outside.
 */
typedef struct {
    int64_t item, frame, y, x, count;
} as_pixels;

/* Row y of a frame of x, as pixels by channels. */
AS_INLINE as_view as_image_row(const as_conv_args *args, int64_t item, int64_t frame, int64_t y) {
    const as_tensor4 *x = &args->x;
    int64_t offset = item * x->strides[0] + frame * args->frames.x_stride + y * x->strides[2];
    return (as_view){as_offset(x->data, offset, x->dtype), x->dtype, x->strides[3], x->strides[1]};
}

/* The arguments, with a 2-d convolution as a 3-d one of a single frame. The rest of this file needs them so. */
AS_INLINE as_conv_args as_with_frames(const void *given) {
    as_conv_args args = *(const as_conv_args *)given;
    if (!args.frames.planes) args.frames = (as_frames){.count = 1, .planes = 1, .out = 1, .stride = 1, .dilation = 1};
    return args;
}

/* The frame of x that a plane of the weight meets, for a frame of the output. */
AS_INLINE int64_t as_frame_at(const as_conv_args *args, int64_t frame, int64_t plane) {
    return frame * args->frames.stride - args->frames.pad + plane * args->frames.dilation;
}

AS_INLINE int64_t as_taps(const as_conv_args *args) { return args->frames.planes * args->kernel_h * args->kernel_w; }

/* What a depthwise convolution reads and writes, as floats. */
AS_INLINE int64_t as_depthwise_bytes(const as_conv_args *args) {
    int64_t pixels = args->frames.count * args->height * args->width + args->frames.out * args->out_h * args->out_w;
    return 4 * args->batch * args->channels * pixels;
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
