/* Convolution as an implicit GEMM: the im2col matrix, a row for each output pixel, is built a few rows at a time. */
#include "conv/conv.h"

#include "matmul/matmul.h"
#include "vec_math.h"

enum { GATHER_CHANNELS = 64 };

static void normalize(float *pixels, int64_t step, int64_t count, const as_conv_args *args, int64_t first,
                      int64_t channels) {
    for (int64_t c = 0; c < channels; c += AS_LANES) {
        as_vec scale = as_splat(1), shift = {0};
        if (args->scale) {
            scale = as_read_part(args->scale, first + c, channels - c, AS_F32);
            shift = as_read_part(args->shift, first + c, channels - c, AS_F32);
        }
        float *p = pixels + c;
        if (args->silu)
            for (int64_t i = 0; i < count; i++, p += step) as_store(p, as_silu(as_load(p) * scale + shift));
        else
            for (int64_t i = 0; i < count; i++, p += step) as_store(p, as_load(p) * scale + shift);
    }
}

void as_read_pixels(float *to, int64_t step, const as_conv_args *args, as_pixels run, int64_t channel,
                    int64_t channels) {
    int64_t zoom = args->upsample, begin = as_max(run.x, 0), end = as_min(run.x + run.count, args->width * zoom);
    if (run.y < 0 || run.y >= args->height * zoom || begin >= end || run.frame < 0 || run.frame >= args->frames.count) {
        as_zero_block(to, step, run.count, channels);
        return;
    }
    if (begin > run.x) as_zero_block(to, step, begin - run.x, channels);
    if (end < run.x + run.count) as_zero_block(to + (end - run.x) * step, step, run.x + run.count - end, channels);
    to += (begin - run.x) * step;

    int64_t first = begin / zoom, count = (end - 1) / zoom + 1 - first;
    as_view row = as_view_from(as_image_row(args, run.item, run.frame, run.y / zoom), first, channel);
    as_read_block(to, step, &row, count, channels);
    if (args->scale || args->silu) normalize(to, step, count, args, run.item * args->channels + channel, channels);
    for (int64_t x = end - 1; zoom > 1 && x > begin; x--) /* from the right, so that none is overwritten too soon */
        for (int64_t c = 0, from = x / zoom - first; c < channels; c += AS_LANES)
            as_store(to + (x - begin) * step + c, as_load(to + from * step + c));
}

/* The matmul's depth follows the weight's order in memory: (channel, tap) as torch makes it, or (tap, channel). */
typedef enum { TAPS_INSIDE, CHANNELS_INSIDE, SCATTERED } weight_order;

static int is_dense(const int64_t sizes[4], const int64_t strides[4]) {
    for (int64_t i = 3, expected = 1; i >= 0; expected *= sizes[i--])
        if (sizes[i] > 1 && strides[i] != expected) return 0;
    return 1;
}

static weight_order order_of(const as_conv_args *args) {
    const int64_t *s = args->weight.strides, c = args->channels, h = args->kernel_h, w = args->kernel_w;
    int64_t planes = args->frames.planes, apart = args->frames.weight_stride;
    if (is_dense((int64_t[]){planes, h, w, c}, (int64_t[]){apart, s[2], s[3], s[1]})) return CHANNELS_INSIDE;
    return is_dense((int64_t[]){c, planes, h, w}, (int64_t[]){s[1], apart, s[2], s[3]}) ? TAPS_INSIDE : SCATTERED;
}

/* Where the window of output pixel `row` starts. Its frame is the output's. */
static as_pixels window_of(const as_conv_args *args, int64_t row) {
    int64_t line = row / args->out_w, image = line / args->out_h;
    return (as_pixels){image / args->frames.out, image % args->frames.out,
                       line % args->out_h * args->stride_h - args->pad_top,
                       row % args->out_w * args->stride_w - args->pad_left, 1};
}

/* Taps `first` to `end` of a window, counted row by row and plane by plane. */
static void read_taps(float *to, int64_t step, const as_conv_args *args, as_pixels window, int64_t first, int64_t end,
                      int64_t channel, int64_t channels) {
    for (int64_t tap = first, count; tap < end; tap += count) {
        int64_t line = tap / args->kernel_w, x = tap % args->kernel_w;
        int64_t plane = line < args->kernel_h ? 0 : line / args->kernel_h, y = line - plane * args->kernel_h;
        count = args->dilation_w == 1 && step >= as_round_up(channels, AS_LANES) ? as_min(args->kernel_w - x, end - tap)
                                                                                 : 1;
        as_pixels run = {window.item, as_frame_at(args, window.frame, plane), window.y + y * args->dilation_h,
                         window.x + x * args->dilation_w, count};
        as_read_pixels(to + (tap - first) * step, step, args, run, channel, channels);
    }
}

/* A window in torch's order, straight from the planes of a picture. Returns 0 if its vectors would leave the picture. */
static int copy_window(float *to, const as_conv_args *args, as_pixels window) {
    int64_t wide = args->kernel_w, high = args->kernel_h, down = args->x.strides[2];
    if (window.x < 0 || window.x + as_round_up(wide, AS_LANES) > args->width) return 0;
    if (window.y < 0 || window.y + high > args->height) return 0;
    const float *plane = (const float *)as_image_row(args, window.item, 0, window.y).data + window.x;
    for (int64_t c = 0, channels = args->channels; c < channels; c++, plane += args->x.strides[1])
        for (int64_t y = 0; y < high; y++, to += wide)
            for (int64_t x = 0; x < wide; x += AS_LANES) as_store(to + x, as_read(plane, y * down + x, AS_F32));
    return 1;
}

/* Whole vectors are stored, in an order that lets later ones overwrite what earlier ones spilled. */
static void write_windows(const void *context, float *to, int64_t row_step, int64_t row, int64_t rows) {
    const as_conv_args *args = context;
    int64_t taps = as_taps(args);
    int interleaved = order_of(args) == TAPS_INSIDE;
    int is_planar = interleaved && args->x.dtype == AS_F32 && args->x.strides[3] == 1 && !args->scale && !args->silu;
    is_planar &= args->dilation_h * args->dilation_w * args->upsample * args->frames.planes * args->frames.count == 1;
    for (int64_t i = 0; i < rows; i++, to += row_step) {
        as_pixels window = window_of(args, row + i);
        if (is_planar && as_frame_at(args, window.frame, 0) == 0 && copy_window(to, args, window)) continue;
        if (!interleaved) read_taps(to, args->channels, args, window, 0, taps, 0, args->channels);
        for (int64_t c = 0; interleaved && c < args->channels; c += GATHER_CHANNELS)
            for (int64_t tap = (taps - 1) / AS_LANES * AS_LANES; tap >= 0; tap -= AS_LANES) {
                _Alignas(64) float gathered[AS_LANES * GATHER_CHANNELS];
                int64_t channels = as_min(GATHER_CHANNELS, args->channels - c), count = as_min(AS_LANES, taps - tap);
                read_taps(gathered, GATHER_CHANNELS, args, window, tap, tap + count, c, channels);
                as_read_block(to + c * taps + tap, taps, &(as_view){gathered, AS_F32, 1, GATHER_CHANNELS}, channels,
                              count);
            }
    }
}

/* Whether x needs no im2col: it is the matmul's left operand as it stands. */
static int is_pointwise(const as_conv_args *args) {
    const as_frames *frames = &args->frames;
    int follow = frames->count == 1 || frames->x_stride == args->height * args->width * args->x.strides[3];
    if (!follow || frames->pad || frames->stride > 1 || frames->out != frames->count) return 0;
    return as_taps(args) * args->stride_h * args->stride_w * args->upsample == 1 && !args->scale &&
           !args->silu && !args->pad_top && !args->pad_left && args->out_h == args->height &&
           args->out_w == args->width && (args->height == 1 || args->x.strides[2] == args->width * args->x.strides[3]);
}

static as_matmul_args matmul_of(const as_conv_args *args) {
    const int64_t *x = args->x.strides, pixels = args->frames.out * args->out_h * args->out_w;
    return (as_matmul_args){
        .m = args->batch * pixels,
        .k = args->channels * as_taps(args),
        .a = {args->x.data, args->x.dtype, pixels, x[0], x[3], x[1]},
        .count = 1,
        .products = {{args->weight.data, args->filters, args->weight.dtype, 1, args->weight.strides[0], 0,
                      args->packing, 0, args->epilogue}},
    };
}

/* A weight that is dense in neither order is copied to the front of the workspace. */
static int64_t copy_bytes(const as_conv_args *args) {
    int64_t floats = args->filters * args->channels * as_taps(args);
    return order_of(args) == SCATTERED ? as_round_up(4 * floats, AS_LINE) : 0;
}

static as_conv_args with_weight_at(as_conv_args args, void *copy) {
    int64_t c = args.channels, w = args.kernel_w;
    if (order_of(&args) != SCATTERED) return args;
    args.weight = (as_tensor4){copy, AS_F32, {as_taps(&args) * c, 1, w * c, c}};
    args.frames.weight_stride = args.kernel_h * w * c;
    return args;
}

static void copy_weight(const as_team *team, const void *pointer, as_task task) {
    const as_conv_args *args = pointer;
    const int64_t *s = args->weight.strides;
    as_range share = as_split(task, args->filters, 1);
    float *to = (float *)team->workspace + share.begin * args->channels * as_taps(args);
    for (int64_t f = share.begin; f < share.end; f++)
        for (int64_t tap = 0; tap < as_taps(args); tap++) {
            int64_t line = tap / args->kernel_w, first = f * s[0] + tap % args->kernel_w * s[3];
            first += line / args->kernel_h * args->frames.weight_stride + line % args->kernel_h * s[2];
            for (int64_t c = 0; c < args->channels; c++)
                *to++ = as_get(args->weight.data, first + c * s[1], args->weight.dtype);
        }
}

enum { DIRECT = 1, WINOGRAD = 2 }; /* the variants */

static int uses_winograd(const as_conv_args *args) {
    return as_winograd_suits(args) && args->variant != DIRECT && (args->variant == WINOGRAD || as_winograd_wins(args));
}

int64_t as_conv_workspace(const void *pointer, int64_t threads) {
    const as_conv_args given[1] = {as_with_frames(pointer)}, args = with_weight_at(*given, 0);
    if (!as_is_weight_format(given->weight.dtype)) return -AS_UNKNOWN_FORMAT;
    if (uses_winograd(&args)) return copy_bytes(given) + as_winograd_bytes(&args, threads);
    as_matmul_args matmul = matmul_of(&args);
    as_row_source windows = {write_windows, &args};
    return copy_bytes(given) + as_gemm_bytes(&matmul, is_pointwise(&args) ? 0 : &windows, threads);
}

void as_conv(const as_team *whole, const void *pointer) {
    const as_conv_args given[1] = {as_with_frames(pointer)}, args = with_weight_at(*given, whole->workspace);
    as_team team = as_after(whole, copy_bytes(given));
    if (copy_bytes(given)) as_share_evenly(whole, copy_weight, given, given->filters, copy_bytes(given));
    if (uses_winograd(&args)) {
        as_winograd(&team, &args);
        return;
    }
    as_matmul_args matmul = matmul_of(&args);
    as_row_source windows = {write_windows, &args};
    as_gemm(&team, &matmul, is_pointwise(&args) ? 0 : &windows);
}
