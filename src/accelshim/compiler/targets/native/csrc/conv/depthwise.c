/* Depthwise convolution. A vector holds neighbouring channels, and a task is some channels of one row of the output. */
#include "conv/conv.h"

enum { CHANNELS = 64, VECTORS = CHANNELS / AS_LANES, RUN = 32, TILE = 8 };

/* How many pixels of x a row of the window passes over, for `count` pixels of the output. */
static int64_t reach(const as_conv_args *args, int64_t count) {
    return (count - 1) * args->stride_w + (args->kernel_w - 1) * args->dilation_w + 1;
}

static int64_t own_floats(const as_conv_args *args) { return (as_taps(args) + reach(args, RUN) + RUN) * CHANNELS; }

int64_t as_depthwise_workspace(const void *pointer, int64_t threads) {
    as_conv_args args = as_with_frames(pointer);
    return 4 * threads * own_floats(&args);
}

/* Adds one row of the window to TILE pixels. */
static void add_row(as_vec *sums, const as_vec *pixels, const as_vec *weights, const as_conv_args *args) {
    int64_t step = args->stride_w * VECTORS;
    as_vec tile[TILE];
    AS_UNROLL for (int i = 0; i < TILE; i++) tile[i] = sums[i * VECTORS];
    for (int64_t x = 0; x < args->kernel_w; x++, pixels += args->dilation_w * VECTORS)
        AS_UNROLL for (int i = 0; i < TILE; i++) tile[i] += pixels[i * step] * weights[x * VECTORS];
    AS_UNROLL for (int i = 0; i < TILE; i++) sums[i * VECTORS] = tile[i];
}

static void convolve_line(const as_conv_args *args, int64_t line, int64_t first, int64_t channels, as_vec *weights) {
    as_vec *sums = weights + as_taps(args) * VECTORS, *pixels = sums + RUN * VECTORS;
    int64_t image = line / args->out_h, top = line % args->out_h * args->stride_h - args->pad_top;
    for (int64_t x = 0; x < args->out_w; x += RUN) {
        int64_t count = as_min(RUN, args->out_w - x), tiled = as_round_up(count, TILE);
        as_zero_block((float *)sums, CHANNELS, tiled, channels);
        for (int64_t row = 0; row < args->frames.planes * args->kernel_h; row++) {
            as_pixels run = {image / args->frames.out, as_frame_at(args, image % args->frames.out, row / args->kernel_h),
                             top + row % args->kernel_h * args->dilation_h, x * args->stride_w - args->pad_left,
                             reach(args, tiled)};
            as_read_pixels((float *)pixels, CHANNELS, args, run, first, channels);
            for (int64_t i = 0; i < tiled; i += TILE)
                for (int64_t j = 0; j * AS_LANES < channels; j++)
                    add_row(sums + i * VECTORS + j, pixels + i * args->stride_w * VECTORS + j,
                            weights + row * args->kernel_w * VECTORS + j, args);
        }
        as_run_epilogue(&args->epilogue, (float *)sums, CHANNELS, line * args->out_w + x, first, count, channels);
    }
}

static void convolve_share(const as_team *team, const void *pointer, as_task part) {
    as_conv_args args = as_with_frames(pointer);
    int64_t lines = args.batch * args.frames.out * args.out_h, taps = as_taps(&args);
    float *weights = (float *)team->workspace + team->id * own_floats(&args);
    as_range share = as_split(part, as_ceil_div(args.channels, CHANNELS) * lines, 1);
    for (int64_t task = share.begin; task < share.end; task++) {
        int64_t first = task / lines * CHANNELS, channels = as_min(CHANNELS, args.channels - first);
        as_view filters = as_view_from((as_view){args.weight.data, args.weight.dtype, 1, taps}, 0, first);
        if (task == share.begin || task % lines == 0) as_read_block(weights, CHANNELS, &filters, taps, channels);
        convolve_line(&args, task % lines, first, channels, (as_vec *)weights);
    }
}

void as_depthwise(const as_team *team, const void *pointer) {
    as_conv_args args = as_with_frames(pointer);
    int64_t tasks = as_ceil_div(args.channels, CHANNELS) * args.batch * args.frames.out * args.out_h;
    as_share_evenly(team, convolve_share, pointer, tasks, as_depthwise_bytes(&args));
}
