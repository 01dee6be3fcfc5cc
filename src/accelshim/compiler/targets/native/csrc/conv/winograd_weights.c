/* The weights' side of Winograd convolution: evaluates them at the points, and multiplies the tiles by them.

   With many tiles, a row of points is written out as panels. With few, that would cost more than the multiplying, so
   the narrow form takes one vector of filters at a time and finishes evaluating them in registers. Weights are
   evaluated without the usual factors 1/4, -1/6, -1/6, 1/24, 1/24 and 1, which are free at the output. */
#include "conv/winograd.h"
#include "packed/packed.h"

enum { FETCH_CHANNELS = 16 / AS_NR_VECTORS };
static const float POINT[SIDE] = {0, 1, -1, 2, -2, 0};

/* A slice of channels for one panel or vector of filters. `A panels` and `sums` are those of point 0. */
typedef struct {
    const as_winograd_plan *plan;
    const float *a_panels;
    float *sums;
    int64_t tiles, depth;
    int add;
} slice;

static int64_t width_of(const as_winograd_plan *plan) { return plan->narrow ? AS_LANES : AS_NR; }

/* A slice of a filter lies in one run in torch's order, and in a run for each tap with channels last. */
static int64_t runs_of(const as_conv_args *args) { return args->weight.strides[1] == 1 ? as_taps(args) : 1; }

/* One run of each filter of a panel. The rows describe a weight of floats too. */
static as_packed_rows run_at(const as_winograd_plan *plan, int64_t filter, int64_t channel, int64_t run) {
    const as_conv_args *args = plan->args;
    const int64_t *strides = args->weight.strides;
    int64_t first = args->packing.first + filter * strides[0] + channel * strides[1] + run * args->channels;
    return (as_packed_rows){args->weight.data, &args->packing, first, strides[0],
                            as_min(width_of(plan), args->filters - filter),
                            as_slice_depth(plan, channel) * as_taps(args) / runs_of(args)};
}

/* As [channel and tap][filter]. */
static as_view as_floats(as_packed_rows rows, int64_t dtype) {
    return (as_view){as_offset(rows.data, rows.first, dtype), dtype, 1, rows.stride};
}

/* Writes [channel][tap][filter]. */
static void read_taps(const as_winograd_plan *plan, float *to, int64_t filter, int64_t channel) {
    const as_conv_args *args = plan->args;
    int64_t width = width_of(plan), runs = runs_of(args);
    int64_t filled = as_round_up(as_min(width, args->filters - filter), AS_LANES);
    as_zero_block(to + filled, width, as_slice_depth(plan, channel) * as_taps(args), width - filled);
    for (int64_t run = 0; run < runs; run++, to += width) {
        as_packed_rows rows = run_at(plan, filter, channel, run);
        if (args->weight.dtype == AS_PACKED) {
            as_unpack_transposed(to, runs * width, rows, 0);
        } else {
            as_view from = as_floats(rows, args->weight.dtype);
            as_read_block(to, runs * width, &from, rows.length, rows.count);
        }
    }
}

static void fetch_taps(const as_winograd_plan *plan, as_lookahead *ahead, int64_t filter, int64_t channel) {
    const as_conv_args *args = plan->args;
    for (int64_t run = 0; run < runs_of(args); run++) {
        as_packed_rows rows = run_at(plan, filter, channel, run);
        if (args->weight.dtype == AS_PACKED) {
            as_prefetch_packed(ahead, rows);
        } else {
            as_view from = as_floats(rows, args->weight.dtype);
            as_prefetch_later(ahead, &from, rows.length, rows.count);
        }
    }
}

/* A column of the filter, whose taps are `step` apart, at x. */
AS_INLINE as_vec evaluate_column(const as_vec *g, int64_t step, float x) {
    return (g[2 * step] * x + g[step]) * x + g[0];
}

AS_INLINE void evaluate_row(as_vec *to, int64_t step, as_vec g0, as_vec g1, as_vec g2) {
    as_vec even_one = g0 + g2, even_two = g0 + 4 * g2;
    to[0] = g0, to[step] = even_one + g1, to[2 * step] = even_one - g1;
    to[3 * step] = even_two + 2 * g1, to[4 * step] = even_two - 2 * g1, to[5 * step] = g2;
}

static void multiply_wide_row(const slice *part, int row, const as_vec *taps, float *panels, as_lookahead *ahead) {
    enum { TAP = AS_NR_VECTORS };
    const as_winograd_plan *plan = part->plan;
    int64_t step = plan->panel_step / AS_LANES, channel_step = as_taps(plan->args) * TAP;
    float x = POINT[row];
    if (row == SIDE - 1) taps += 6 * TAP;
    as_vec *to = (as_vec *)panels;
    for (int64_t c = 0, depth = part->depth; c < depth; c++) {
        if (c % FETCH_CHANNELS == 0) as_prefetch_some(ahead);
        for (const as_vec *g = taps + c * channel_step, *end = g + TAP; g < end; g++, to++)
            if (x == 0) evaluate_row(to, step, g[0], g[TAP], g[2 * TAP]);
            else
                evaluate_row(to, step, evaluate_column(g, 3 * TAP, x), evaluate_column(g + TAP, 3 * TAP, x),
                             evaluate_column(g + 2 * TAP, 3 * TAP, x));
    }
    as_factors factors = {.count = part->tiles, .depth = part->depth};
    for (int j = 0, point = row * SIDE; j < SIDE; j++, point++) {
        if (j == plan->skipped) continue;
        factors.rows = part->a_panels + point * plan->a_step, factors.panel = panels + j * plan->panel_step;
        as_multiply(part->sums + point * plan->sum_step, AS_NR, part->add, &factors, ahead);
    }
}

/* One A panel at two points that are `gap` apart: x and -x, or with `ends` 0 and infinity. A channel's three
   coefficients are at g, and the next channel's `step` further. */
AS_INLINE void multiply_two(const slice *part, float *sums, const float *a_panel, int64_t gap, const as_vec *g,
                            int64_t step, float x, int rows, int ends, as_lookahead *ahead) {
    as_vec sum[2][AS_MR];
    AS_UNROLL for (int i = 0; i < rows; i++) sum[0][i] = sum[1][i] = (as_vec){0};
    const float *other = a_panel + gap * part->plan->a_step;
    for (int64_t c = 0; c < part->depth; c += AS_LANES, a_panel += AS_CHUNK, other += AS_CHUNK) {
        if (c % AS_PREFETCH_DEPTH == 0) as_prefetch_some(ahead);
        for (int64_t k = 0, count = as_min(AS_LANES, part->depth - c); k < count; k++, g += step) {
            as_vec even = g[0] + x * x * g[2];
            as_vec first = ends ? g[0] : even + x * g[1], second = ends ? g[2] : even - x * g[1];
            AS_UNROLL for (int i = 0; i < rows; i++) {
                sum[0][i] = as_multiply_add(sum[0][i], as_splat(a_panel[i * AS_LANES + k]), first, 0);
                sum[1][i] = as_multiply_add(sum[1][i], as_splat(other[i * AS_LANES + k]), second, 0);
            }
        }
    }
    as_vec *to = (as_vec *)sums, *far = (as_vec *)(sums + gap * part->plan->sum_step);
    if (part->add) {
        AS_UNROLL for (int i = 0; i < rows; i++)
            sum[0][i] += to[i * AS_NR_VECTORS], sum[1][i] += far[i * AS_NR_VECTORS];
    }
    AS_UNROLL for (int i = 0; i < rows; i++)
        to[i * AS_NR_VECTORS] = sum[0][i], far[i * AS_NR_VECTORS] = sum[1][i];
}

AS_INLINE void multiply_six(const slice *part, float *sums, const float *a_panel, const as_vec *g, int64_t step,
                            int rows, as_lookahead *ahead) {
    multiply_two(part, sums, a_panel, SIDE - 1, g, step, 0, rows, 1, ahead);
    _Pragma("GCC unroll 1") for (int j = 1; j < SIDE - 1; j += 2)
        multiply_two(part, sums + j * part->plan->sum_step, a_panel + j * part->plan->a_step, 1, g, step, POINT[j],
                     rows, 0, ahead);
}

static void multiply_narrow_row(const slice *part, int row, const as_vec *taps, as_vec *evaluated,
                                as_lookahead *ahead) {
    const as_vec *g = row == SIDE - 1 ? taps + 6 : taps;
    int64_t step = as_taps(part->plan->args), depth = part->depth;
    float x = POINT[row];
    if (x != 0) {
        for (int64_t c = 0; c < depth; c++) {
            AS_UNROLL for (int j = 0; j < 3; j++) evaluated[3 * c + j] = evaluate_column(taps + c * step + j, 3, x);
        }
        g = evaluated, step = 3;
    }
    const float *a_panel = part->a_panels + row * SIDE * part->plan->a_step;
    float *sums = part->sums + row * SIDE * part->plan->sum_step;
    for (int64_t left = part->tiles; left > 0; left -= AS_MR) {
        if (left > 4) multiply_six(part, sums, a_panel, g, step, AS_MR, ahead);
        else multiply_six(part, sums, a_panel, g, step, 4, ahead);
        sums += AS_MR * AS_NR, a_panel += AS_MR * as_round_up(depth, AS_LANES);
    }
}

static int64_t fetch_calls(const slice *part) {
    int64_t side = SIDE - (part->plan->skipped >= 0), calls = as_prefetch_calls(part->tiles, part->depth);
    return part->plan->planes * side * (part->plan->narrow ? 3 * calls : part->depth / FETCH_CHANNELS + side * calls);
}

void as_sum_points(const as_winograd_plan *plan, float *sums, float *scratch, const float *packed, int64_t tiles,
                   int64_t first, int64_t next) {
    const as_conv_args *args = plan->args;
    int64_t end = as_min(first + plan->task_filters, args->filters), width = width_of(plan);
    int64_t slice_floats = plan->planes * POINTS * plan->a_step;
    int64_t share = slice_floats * width / as_round_up(end - first, width);
    float *taps = scratch, *evaluated = taps + as_taps(args) * plan->slice * width;
    for (int64_t i = 0; plan->skipped >= 0 && i < as_ceil_div(end - first, AS_NR) * POINTS; i++)
        if (i % SIDE == plan->skipped || i / SIDE % SIDE == plan->skipped)
            as_zero_block(sums + i * plan->sum_step, 0, 1, tiles * AS_NR);
    for (int64_t channel = 0; channel < args->channels; channel += plan->slice)
        for (int64_t j = 0; first + j < end; j += width) {
            slice part = {.plan = plan, .tiles = tiles, .depth = as_slice_depth(plan, channel), .add = channel > 0};
            part.a_panels = packed + channel / plan->slice * slice_floats;
            part.sums = sums + j / AS_NR * POINTS * plan->sum_step + j % AS_NR;
            read_taps(plan, taps, first + j, channel);
            int is_last = channel + part.depth == args->channels;
            as_lookahead ahead;
            as_prefetch_nothing(&ahead);
            if (first + j + width < end) fetch_taps(plan, &ahead, first + j + width, channel);
            else if (!is_last) fetch_taps(plan, &ahead, first, channel + part.depth);
            else if (next >= 0) fetch_taps(plan, &ahead, next, 0);
            if (plan->narrow) { /* it reads A panels faster than the outer caches supply them */
                const float *a_panels = (is_last ? packed : part.a_panels + slice_floats) + j / width * share;
                as_prefetch_later(&ahead, &(as_view){(float *)a_panels, AS_F32, 0, 1}, 1, share);
            }
            as_set_pace(&ahead, fetch_calls(&part));
            for (int64_t plane = 0; plane < plan->planes; plane++) {
                const as_vec *own = (as_vec *)(taps + (plan->first_plane + plane) * TAPS * width);
                for (int row = 0; row < SIDE; row++) {
                    if (row == plan->skipped) continue;
                    if (plan->narrow) multiply_narrow_row(&part, row, own, (as_vec *)evaluated, &ahead);
                    else multiply_wide_row(&part, row, own, evaluated, &ahead);
                }
                part.a_panels += POINTS * plan->a_step, part.add = 1;
            }
        }
}
