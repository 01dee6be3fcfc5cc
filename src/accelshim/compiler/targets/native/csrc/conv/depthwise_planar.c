/* Depthwise convolution of an image that lies plane by plane, with a stride of 1. A vector holds neighbouring pixels,
   and a task is a band of rows of one plane. The band is staged with its padding, so that each tap is the same offset
   for all its pixels. It has no frames, and nothing is applied to x as it is read. */
#include "conv/conv.h"

enum { BAND_FLOATS = 4096, TILE = 8, TILE_FLOATS = TILE * AS_LANES };

typedef struct {
    int64_t pitch, rows, halo; /* the staged band has `halo` more rows than it gives */
    int64_t image_floats, sum_floats;
} band;

static band band_of(const as_conv_args *args) {
    band b = {.pitch = as_round_up(args->out_w + (args->kernel_w - 1) * args->dilation_w, AS_LANES)};
    b.halo = (args->kernel_h - 1) * args->dilation_h;
    b.rows = as_min(args->out_h, as_max(BAND_FLOATS / b.pitch, b.halo + 1));
    b.sum_floats = as_round_up(b.rows * b.pitch, TILE_FLOATS);
    b.image_floats = b.sum_floats + (b.halo + 1) * b.pitch;
    return b;
}

static int64_t own_floats(const as_conv_args *args, band b) {
    return b.image_floats + b.sum_floats + as_round_up(args->kernel_h * args->kernel_w, AS_LANES);
}

int64_t as_depthwise_planar_workspace(const void *args, int64_t threads) {
    return 4 * threads * own_floats(args, band_of(args));
}

static void stage(float *image, const as_conv_args *args, band b, int64_t item, int64_t channel, int64_t top) {
    const as_tensor4 *x = &args->x;
    as_view plane = {as_offset(x->data, item * x->strides[0] + channel * x->strides[1], x->dtype), x->dtype,
                     x->strides[2], x->strides[3]};
    as_zero_block(image, 0, 1, b.image_floats);
    for (int64_t y = as_max(top, 0); y < as_min(top + b.rows + b.halo, args->height); y++) {
        as_view row = as_view_from(plane, y, 0);
        as_read_block(image + (y - top) * b.pitch + args->pad_left, 0, &row, 1, args->width);
    }
}

static void convolve(float *sums, const float *image, const float *weights, const as_conv_args *args, int64_t pitch,
                     int64_t count) {
    int64_t high = args->kernel_h, wide = args->kernel_w, down = args->dilation_h * pitch, across = args->dilation_w;
    for (int64_t at = 0; at < count; at += TILE_FLOATS) {
        as_vec tile[TILE] = {0};
        for (int64_t y = 0; y < high; y++)
            for (int64_t x = 0; x < wide; x++) {
                const float *pixels = image + at + y * down + x * across;
                AS_UNROLL for (int i = 0; i < TILE; i++) tile[i] += as_load(pixels + i * AS_LANES) * weights[y * wide + x];
            }
        AS_UNROLL for (int i = 0; i < TILE; i++) as_store(sums + at + i * AS_LANES, tile[i]);
    }
}

/* One column of a matrix of pixels by filters, for one item, as a matrix of that plane's rows and columns. */
static void select_plane(as_matrix *matrix, const as_conv_args *args, int64_t item, int64_t channel) {
    void *data = as_offset(matrix->data, item * matrix->group_stride + channel * matrix->col_stride, matrix->dtype);
    *matrix = (as_matrix){data, matrix->dtype, args->out_h, 0, args->out_w * matrix->row_stride, matrix->row_stride};
}

static void convolve_share(const as_team *team, const void *pointer, as_task part) {
    const as_conv_args *args = pointer;
    band b = band_of(args);
    float *image = (float *)team->workspace + team->id * own_floats(args, b);
    float *sums = image + b.image_floats, *weights = sums + b.sum_floats;
    int64_t bands = as_ceil_div(args->out_h, b.rows), taps = args->kernel_h * args->kernel_w;
    as_range share = as_split(part, args->batch * args->channels * bands, 1);
    for (int64_t task = share.begin; task < share.end; task++) {
        int64_t item = task / bands / args->channels, channel = task / bands % args->channels;
        int64_t first = task % bands * b.rows, rows = as_min(b.rows, args->out_h - first);
        as_view filter = as_view_from((as_view){args->weight.data, args->weight.dtype, taps, 1}, channel, 0);
        as_read_block(weights, 0, &filter, 1, taps);
        stage(image, args, b, item, channel, first - args->pad_top);
        convolve(sums, image, weights, args, b.pitch, rows * b.pitch);
        as_epilogue epilogue = args->epilogue;
        select_plane(&epilogue.out, args, item, channel);
        for (int64_t i = 0; i < epilogue.count; i++)
            if (as_has_operand(&epilogue.ops[i])) select_plane(&epilogue.ops[i].operand, args, item, channel);
        as_run_epilogue(&epilogue, sums, b.pitch, first, 0, rows, args->out_w);
    }
}

void as_depthwise_planar(const as_team *team, const void *pointer) {
    as_conv_args args = as_with_frames(pointer);
    int64_t tasks = args.batch * args.channels * as_ceil_div(args.out_h, band_of(&args).rows);
    as_share_evenly(team, convolve_share, pointer, tasks, as_depthwise_bytes(&args));
}
