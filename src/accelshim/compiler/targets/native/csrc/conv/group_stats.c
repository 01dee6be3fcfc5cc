/* GroupNorm's statistics, in one pass. Each piece of an image is summed in floats as distances from its first pixel, so
   a large mean costs no accuracy. The pieces are then added in doubles, in an order that does not depend on the
   threads. */
#include "block.h"
#include "team/team.h"

enum { PIECE_PIXELS = 256, LONGEST_PIECE = 4096, LEAST_PIECES = 16, STRIP_PIXELS = 16, STRIP_CHANNELS = 128 };

typedef struct {
    double sum, squares;
} moments;

/* Adds `count` values, given the sums of their distances from `origin` and of the squares of those. */
static void add_moments(moments *total, int64_t count, double origin, double sum, double squares) {
    total->sum += sum + (double)count * origin;
    total->squares += squares + origin * (2 * sum + (double)count * origin);
}

static int is_planar(const as_tensor4 *x, int64_t width) {
    return x->dtype == AS_F32 && x->strides[3] == 1 && x->strides[2] == width && x->strides[1] != 1;
}

/* Planes are read one after another, and memory is quick only in long runs. */
static int64_t piece_pixels(const as_group_stats_args *args) {
    int64_t share = as_round_up(args->height * args->width / LEAST_PIECES, PIECE_PIXELS);
    return is_planar(&args->x, args->width) ? AS_CLAMP(share, PIECE_PIXELS, LONGEST_PIECE) : PIECE_PIXELS;
}

static int64_t image_pieces(const as_group_stats_args *args) {
    return as_ceil_div(args->height * args->width, piece_pixels(args));
}
static int64_t own_floats(const as_group_stats_args *args) { return 3 * as_round_up(args->channels, 16); }

int64_t as_group_stats_workspace(const void *pointer, int64_t threads) {
    const as_group_stats_args *args = pointer;
    return 4 * threads * own_floats(args) + args->batch * image_pieces(args) * args->groups * (int64_t)sizeof(moments);
}

static void add_strip(as_view x, int64_t pixels, int64_t channels, const as_vec *origins, as_vec *sums,
                      as_vec *squares) {
    _Alignas(64) float staged[STRIP_PIXELS * STRIP_CHANNELS];
    if (x.dtype != AS_F32 || x.col_stride != 1 || channels % AS_LANES) {
        as_read_block(staged, STRIP_CHANNELS, &x, pixels, channels);
        x = (as_view){staged, AS_F32, STRIP_CHANNELS, 1};
    }
    for (int64_t j = 0; j * AS_LANES < channels; j++) {
        as_vec sum = {0}, square = {0};
        for (int64_t i = 0; i < pixels; i++) {
            as_vec distance = as_read(x.data, i * x.row_stride + j * AS_LANES, AS_F32) - origins[j];
            sum += distance, square += distance * distance;
        }
        sums[j] += sum, squares[j] += square;
    }
}

/* The same for pixels of one channel that are neighbours in memory. */
static void add_run(const float *x, int64_t pixels, float origin, float *sum, float *square) {
    as_vec sums[2] = {0}, squares[2] = {0};
    for (int64_t i = 0; i < pixels; i += 2 * AS_LANES)
        AS_UNROLL for (int j = 0; j < 2; j++) {
            as_vec distance = as_read(x, i + j * AS_LANES, AS_F32) - origin;
            sums[j] += distance, squares[j] += distance * distance;
        }
    *sum = as_sum_lanes(sums[0] + sums[1]), *square = as_sum_lanes(squares[0] + squares[1]);
}

static void sum_piece(const as_group_stats_args *args, int64_t item, int64_t first, float *own, moments *groups) {
    const int64_t *strides = args->x.strides;
    as_matrix image = {as_offset(args->x.data, item * strides[0], args->x.dtype),
                       args->x.dtype,
                       args->width,
                       strides[2],
                       strides[3],
                       strides[1]};
    int64_t count = as_min(piece_pixels(args), args->height * args->width - first), step = own_floats(args) / 3;
    float *origins = own, *sums = own + step, *squares = own + 2 * step;
    as_read_matrix(origins, 0, &image, first, 1, args->channels);
    as_zero_block(sums, step, 2, args->channels);
    int64_t done = is_planar(&args->x, args->width) ? count / (2 * AS_LANES) * (2 * AS_LANES) : 0;
    for (int64_t c = 0; done && c < args->channels; c++)
        add_run((const float *)image.data + c * strides[1] + first, done, origins[c], sums + c, squares + c);
    for (int64_t pixels; done < count; done += pixels) {
        pixels = as_min(STRIP_PIXELS, count - done);
        as_view strip = as_matrix_from(&image, first + done, 0, &pixels);
        for (int64_t c = 0; c < args->channels; c += STRIP_CHANNELS)
            add_strip(as_view_from(strip, 0, c), pixels, as_min(STRIP_CHANNELS, args->channels - c),
                      (as_vec *)(origins + c), (as_vec *)(sums + c), (as_vec *)(squares + c));
    }
    for (int64_t group = 0, c = 0; group < args->groups; group++) {
        moments total = {0};
        for (int64_t end = c + args->channels / args->groups; c < end; c++)
            add_moments(&total, count, origins[c], sums[c], squares[c]);
        groups[group] = total;
    }
}

static void set_affine(const as_group_stats_args *args, int64_t item, int64_t group, moments total) {
    int64_t size = args->channels / args->groups;
    double count = (double)(size * args->height * args->width), mean = total.sum / count;
    double variance = total.squares / count - mean * mean;
    double inverse = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + args->eps);
    for (int64_t c = group * size; c < (group + 1) * size; c++) {
        float scale = args->scale[item * args->channels + c] =
            (float)(inverse * as_get(args->weight, c, args->affine_dtype));
        args->shift[item * args->channels + c] = (float)(as_get(args->bias, c, args->affine_dtype) - mean * scale);
    }
}

static void fold_group(const as_group_stats_args *args, int64_t item, int64_t group, const moments *pieces) {
    moments total = {0};
    for (int64_t i = item * image_pieces(args); i < (item + 1) * image_pieces(args); i++)
        total.sum += pieces[i * args->groups + group].sum, total.squares += pieces[i * args->groups + group].squares;
    set_affine(args, item, group, total);
}

/* A group of dense planes is summed and then written while it is still in cache. */
static void normalize_group(const as_group_stats_args *args, int64_t item, int64_t group) {
    int64_t size = args->channels / args->groups, pixels = args->height * args->width, first = item * args->channels;
    const float *x = (const float *)args->x.data + (first + group * size) * pixels;
    moments total = {0};
    for (int64_t at = 0; at < size * pixels; at += LONGEST_PIECE) {
        int64_t count = as_min(LONGEST_PIECE, size * pixels - at), whole = count / (2 * AS_LANES) * (2 * AS_LANES);
        float sum, squares, origin = x[at];
        add_run(x + at, whole, origin, &sum, &squares);
        for (int64_t i = at + whole; i < at + count; i++) sum += x[i] - origin, squares += (x[i] - origin) * (x[i] - origin);
        add_moments(&total, count, origin, sum, squares);
    }
    set_affine(args, item, group, total);
    for (int64_t c = first + group * size; c < first + (group + 1) * size; c++, x += pixels) {
        float scale = args->scale[c], shift = args->shift[c], *out = args->out + c * pixels;
        for (int64_t i = 0; i < pixels; i += AS_LANES)
            as_write_part(out, i, pixels - i, AS_F32, as_read_part(x, i, pixels - i, AS_F32) * scale + shift);
    }
}

static void normalize_groups(const as_team *team, const void *pointer, as_task task) {
    const as_group_stats_args *args = pointer;
    as_range groups = as_split(task, args->batch * args->groups, 1);
    for (int64_t i = groups.begin; i < groups.end; i++) normalize_group(args, i / args->groups, i % args->groups);
}

static moments *all_pieces(const as_team *team, const as_group_stats_args *args) {
    return (moments *)((float *)team->workspace + team->size * own_floats(args));
}

static void sum_pieces(const as_team *team, const void *pointer, as_task task) {
    const as_group_stats_args *args = pointer;
    float *own = (float *)team->workspace + team->id * own_floats(args);
    int64_t per_image = image_pieces(args);
    as_range share = as_split(task, args->batch * per_image, 1);
    for (int64_t i = share.begin; i < share.end; i++)
        sum_piece(args, i / per_image, i % per_image * piece_pixels(args), own, all_pieces(team, args) + i * args->groups);
}

static void fold_groups(const as_team *team, const void *pointer, as_task task) {
    const as_group_stats_args *args = pointer;
    as_range share = as_split(task, args->batch * args->groups, 1);
    for (int64_t i = share.begin; i < share.end; i++)
        fold_group(args, i / args->groups, i % args->groups, all_pieces(team, args));
}

void as_group_stats(const as_team *team, const void *pointer) {
    const as_group_stats_args *args = pointer;
    int64_t groups = args->batch * args->groups;
    int64_t bytes = args->batch * args->channels * args->height * args->width * as_size_of(args->x.dtype);
    if (args->out) {
        as_share_evenly(team, normalize_groups, args, groups, 2 * bytes);
        return;
    }
    as_share_evenly(team, sum_pieces, args, args->batch * image_pieces(args), bytes);
    as_share_evenly(team, fold_groups, args, groups, groups * image_pieces(args) * (int64_t)sizeof(moments));
}
