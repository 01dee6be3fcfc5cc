/* 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which needs 36 multiplications where the direct form needs 144.

   The output is cut into tiles of 4 x 4 pixels. The 6 x 6 inputs of a tile, and each 3 x 3 filter, are evaluated at
   6 x 6 points, the pairs from 0, 1, -1, 2, -2 and infinity. Each point is then a matmul of tiles by channels by filters.
   A block of tiles is evaluated once, into bands. Weights are evaluated a slice at a time, just before they are used. */
#include "conv.h"
#include "multiply.h"
#include "stages.h"

enum { TILE = 4, SIDE = 6, POINTS = SIDE * SIDE, TAPS = 9, MINUS_ONE = 2, LINE_FLOATS = AS_LINE / 4 };
enum { RUN_TILES = 8, RUN_WIDTH = RUN_TILES * TILE + 2, RUN_CHANNELS = 32, PART_TILES = 16, PART_CHANNELS = 256 };
enum { W_SLICE = 64 };
enum { W_TILES = 132 };
enum { W_PACKED = 1 << 20 };
enum { W_LEAST = 66 };
enum { W_COLS = 32 };

typedef struct {
    as_stages stages;
    const as_conv_args *args;
    int64_t across, down, tiles;  /* tiles along and down an image, and in the whole batch */
    int64_t block_tiles, slice;   /* a packed block is [slice of channels][point][band] */
    int64_t task_filters;
    int64_t band_step, sum_step, panel_step; /* from one point to the next, never a multiple of a cache's way */
    int skipped; /* a point at which the input is always 0, or -1 */
} layout;

/* Tiles that lie side by side: as many from `tile` on as there are before `end` and the image's edge. */
static as_pixels run_of(const layout *plan, int64_t tile, int64_t end) {
    int64_t line = tile / plan->across, x = tile % plan->across;
    return (as_pixels){line / plan->down, line % plan->down * TILE, x * TILE,
                       as_min(RUN_TILES, as_min(end - tile, plan->across - x))};
}

AS_INLINE void evaluate_input(as_vec *to, int64_t to_step, const as_vec *d, int64_t step) {
    as_vec d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
    as_vec even_one = d4 - 4 * d2, odd_one = d3 - 4 * d1, even_two = d4 - d2, odd_two = d3 - d1;
    as_vec first = 4 * (d[0] - d2) + even_two, last = d[5 * step] - d3 - 4 * odd_two;
    to[0] = first, to[5 * to_step] = last;
    to[to_step] = even_one + odd_one, to[2 * to_step] = even_one - odd_one;
    to[3 * to_step] = even_two + 2 * odd_two, to[4 * to_step] = even_two - 2 * odd_two;
}

/* Without the usual factors 1/4, -1/6, -1/6, 1/24, 1/24 and 1, which cost nothing in `interpolate`. */
AS_INLINE void evaluate_weight(as_vec *to, int64_t step, as_vec g0, as_vec g1, as_vec g2) {
    as_vec even_one = g0 + g2, even_two = g0 + 4 * g2;
    to[0] = g0, to[step] = even_one + g1, to[2 * step] = even_one - g1;
    to[3 * step] = even_two + 2 * g1, to[4 * step] = even_two - 2 * g1, to[5 * step] = g2;
}

AS_INLINE void interpolate(as_vec *to, int64_t to_step, const as_vec *m, int64_t step) {
    as_vec even_one = (m[step] + m[2 * step]) * (-1.0f / 6), odd_one = (m[step] - m[2 * step]) * (-1.0f / 6);
    as_vec even_two = m[3 * step] + m[4 * step], odd_two = m[3 * step] - m[4 * step], first = m[0], last = m[5 * step];
    to[0] = even_one + even_two * (1.0f / 24) + first * 0.25f;
    to[to_step] = odd_one + odd_two * (1.0f / 12);
    to[2 * to_step] = even_one + even_two * (1.0f / 6);
    to[3 * to_step] = odd_one + odd_two * (1.0f / 3) + last;
}

static int64_t slice_depth(const layout *plan, int64_t channel) {
    return as_min(plan->slice, plan->args->channels - channel / plan->slice * plan->slice);
}

/* Where point 0 of a block's tile has the vector of channels from `channel` on. */
static float *band_place(const layout *plan, float *packed, int64_t tile, int64_t channel) {
    return packed + channel / plan->slice * POINTS * plan->band_step + channel % plan->slice * AS_BAND +
           as_band_row(tile, as_round_up(slice_depth(plan, channel), AS_LANES));
}

static void pack_run(const layout *plan, float *packed, int64_t tile, as_pixels run, int64_t channel, int64_t channels) {
    enum { PIXEL = RUN_CHANNELS / AS_LANES, ROW = RUN_WIDTH * PIXEL };
    const as_conv_args *args = plan->args;
    as_vec image[SIDE * ROW];
    as_pixels row = {run.item, run.y - args->pad_top, run.x - args->pad_left, run.count * TILE + 2};
    for (int i = 0; i < SIDE; i++, row.y++) as_read_pixels((float *)(image + i * ROW), RUN_CHANNELS, args, row, channel, channels);
    int64_t step = plan->band_step / AS_LANES;
    for (int64_t j = 0; j * AS_LANES < channels; j++) {
        for (int64_t x = 0; x < row.count; x++) evaluate_input(image + x * PIXEL + j, ROW, image + x * PIXEL + j, ROW);
    }
    int64_t depth = as_round_up(slice_depth(plan, channel), AS_LANES);
    float *first = band_place(plan, packed, 0, channel);
    for (int64_t i = 0; i < SIDE; i++)
        for (int64_t t = 0; t < run.count && i != plan->skipped; t++)
            for (int64_t j = 0; j * AS_LANES < channels; j++)
                evaluate_input((as_vec *)(first + as_band_row(tile + t, depth)) + j * AS_BAND + i * SIDE * step, step,
                               image + i * ROW + t * TILE * PIXEL + j, PIXEL);
}

static int64_t tiles_in(const layout *plan, int64_t block) {
    return as_min(plan->block_tiles, plan->tiles - block * plan->block_tiles);
}

static void pack_tiles(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const layout *plan = (const layout *)stages;
    int64_t channel_parts = as_ceil_div(plan->args->channels, PART_CHANNELS), base = block * plan->block_tiles;
    int64_t first = part % channel_parts * PART_CHANNELS, last = as_min(first + PART_CHANNELS, plan->args->channels);
    int64_t tile = part / channel_parts * PART_TILES, count = tiles_in(plan, block), end = as_min(tile + PART_TILES, count);
    if (tile < end && end == count)
        for (int64_t spare = count; spare % AS_BAND; spare++)
            for (int64_t c = first; c < last; c += AS_LANES)
                as_zero_block(band_place(plan, packed, spare, c), plan->band_step, POINTS, AS_LANES);
    for (as_pixels run; tile < end; tile += run.count) {
        run = run_of(plan, base + tile, base + end);
        for (int64_t c = first; c < last; c += RUN_CHANNELS) pack_run(plan, packed, tile, run, c, as_min(RUN_CHANNELS, last - c));
    }
}

/* A panel's filters for a slice of channels, as [channel and tap][filter] in the weight's own order. */
static as_view weight_slice(const as_conv_args *args, int64_t filter, int64_t channel) {
    const int64_t *strides = args->weight.strides;
    return (as_view){as_offset(args->weight.data, filter * strides[0] + channel * strides[1], args->weight.dtype),
                     args->weight.dtype, 1, strides[0]};
}

static void read_weights(const layout *plan, float *to, int64_t filter, int64_t channel) {
    const as_conv_args *args = plan->args;
    as_view from = weight_slice(args, filter, channel);
    int64_t depth = slice_depth(plan, channel), filters = as_min(AS_PANEL, args->filters - filter);
    if (args->weight.strides[1] == TAPS) {
        as_pack_panel(to, &from, depth * TAPS, filters);
        return;
    }
    as_zero_block(to, AS_PANEL, filters < AS_PANEL ? depth * TAPS : 0, AS_PANEL);
    for (int64_t tap = 0; tap < TAPS; tap++, from = as_view_from(from, args->channels, 0))
        as_read_block(to + tap * AS_PANEL, TAPS * AS_PANEL, AS_LANES, &from, depth, filters);
}

/* The panels of one row of points. */
static void evaluate_weights(as_vec *to, int64_t step, const as_vec *taps, int64_t depth, int row, as_lookahead *ahead) {
    enum { TAP = AS_PANEL_VECTORS };
    static const float POINT[SIDE] = {0, 1, -1, 2, -2, 0};
    float x = POINT[row];
    as_lookahead cursor = *ahead;
    if (row == SIDE - 1) taps += 6 * TAP;
    for (; depth--; taps += TAPS * TAP, to += TAP) {
        as_fetch_some(&cursor);
        AS_UNROLL for (int j = 0; j < TAP; j++) {
            const as_vec *g = taps + j;
            if (x == 0) evaluate_weight(to + j, step, g[0], g[TAP], g[2 * TAP]);
            else
                evaluate_weight(to + j, step, (g[6 * TAP] * x + g[3 * TAP]) * x + g[0], (g[7 * TAP] * x + g[4 * TAP]) * x + g[TAP],
                                (g[8 * TAP] * x + g[5 * TAP]) * x + g[2 * TAP]);
        }
    }
    *ahead = cursor;
}

static void finish_run(const layout *plan, const float *sums, as_pixels run, int64_t filter, int64_t filters) {
    enum { PIXEL = AS_PANEL_VECTORS, ROW = RUN_TILES * TILE * PIXEL };
    const as_conv_args *args = plan->args;
    as_vec image[TILE * ROW];
    int64_t step = plan->sum_step / AS_LANES;
    for (int64_t t = 0; t < run.count; t++)
        for (int64_t j = 0; j * AS_LANES < filters; j++) {
            as_vec half[SIDE * TILE];
            for (int i = 0; i < SIDE; i++) interpolate(half + i * TILE, 1, (const as_vec *)sums + t * PIXEL + j + i * SIDE * step, step);
            for (int x = 0; x < TILE; x++) interpolate(image + (t * TILE + x) * PIXEL + j, ROW, half + x, TILE);
        }
    for (int64_t y = 0; y < as_min(TILE, args->out_h - run.y); y++)
        as_finish(&args->epilogue, (float *)(image + y * ROW), AS_PANEL, (run.item * args->out_h + run.y + y) * args->out_w + run.x,
                  filter, as_min(run.count * TILE, args->out_w - run.x), filters);
}

static as_lookahead look_ahead(const layout *plan, int64_t filter, int64_t channel, int64_t tiles) {
    const as_conv_args *args = plan->args;
    if (filter < 0 || args->weight.strides[1] != TAPS) return (as_lookahead){0};
    as_view slice = weight_slice(args, filter, channel);
    int64_t depth = slice_depth(plan, channel), side = SIDE - (plan->skipped >= 0);
    return as_look_ahead(&slice, depth * TAPS, as_min(AS_PANEL, args->filters - filter),
                         side * depth + side * side * as_ceil_div(tiles, AS_BAND) * depth / AS_LANES);
}

static void multiply_filters(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed, float *own) {
    const layout *plan = (const layout *)stages;
    const as_conv_args *args = plan->args;
    int64_t tiles = tiles_in(plan, block), first = task * plan->task_filters, end = as_min(first + plan->task_filters, args->filters);
    float *taps = own, *panels = taps + TAPS * plan->slice * AS_PANEL, *all_sums = panels + SIDE * plan->panel_step;
    for (int64_t channel = 0; channel < args->channels; channel += plan->slice, packed += POINTS * plan->band_step)
        for (int64_t filter = first, depth = slice_depth(plan, channel); filter < end; filter += AS_PANEL) {
            float *sums = all_sums + (filter - first) / AS_PANEL * POINTS * plan->sum_step;
            read_weights(plan, taps, filter, channel);
            as_lookahead ahead = filter + AS_PANEL < end ? look_ahead(plan, filter + AS_PANEL, channel, tiles)
                                 : channel + depth < args->channels ? look_ahead(plan, first, channel + depth, tiles)
                                                                    : look_ahead(plan, next * plan->task_filters, 0, tiles);
            for (int i = 0, point = 0; i < SIDE; i++) {
                if (i != plan->skipped) evaluate_weights((as_vec *)panels, plan->panel_step / AS_LANES, (as_vec *)taps, depth, i, &ahead);
                for (int j = 0; j < SIDE; j++, point++)
                    if (i != plan->skipped && j != plan->skipped)
                        as_multiply(sums + point * plan->sum_step, AS_PANEL, channel > 0, packed + point * plan->band_step, tiles,
                                    panels + j * plan->panel_step, depth, &ahead);
                    else if (channel == 0)
                        as_zero_block(sums + point * plan->sum_step, AS_PANEL, tiles, AS_PANEL);
            }
        }
    as_pixels run;
    for (int64_t tile = 0, base = block * plan->block_tiles; tile < tiles; tile += run.count) {
        run = run_of(plan, base + tile, base + tiles);
        for (int64_t filter = first; filter < end; filter += AS_PANEL)
            finish_run(plan, all_sums + (filter - first) / AS_PANEL * POINTS * plan->sum_step + tile * AS_PANEL, run, filter,
                       as_min(AS_PANEL, end - filter));
    }
}

static int64_t odd_lines(int64_t floats) { return (as_ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS; }

static layout lay_out(const as_conv_args *args, int64_t threads) {
    layout plan = {.stages = {.pack = pack_tiles, .use = multiply_filters}, .args = args};
    plan.across = as_ceil_div(args->out_w, TILE), plan.down = as_ceil_div(args->out_h, TILE);
    plan.tiles = args->batch * plan.down * plan.across;
    /* Doubled pixels make a polynomial with the factor 1 + x. */
    plan.skipped = args->upsample % 2 == 0 && args->pad_top % 2 && args->pad_left % 2 ? MINUS_ONE : -1;
    plan.slice = as_even_pieces(args->channels, W_SLICE, RUN_CHANNELS);
    plan.task_filters = as_max(AS_PANEL, W_COLS);
    plan.stages.tasks = as_ceil_div(args->filters, plan.task_filters);
    int64_t most = as_min(W_TILES, as_max(W_LEAST, W_PACKED / (POINTS * args->channels)));
    most = as_min(most, as_max(4 * AS_BAND, plan.tiles * plan.stages.tasks / (2 * threads)));
    plan.block_tiles = as_even_pieces(plan.tiles, most, AS_BAND);
    plan.band_step = odd_lines(plan.block_tiles * plan.slice);
    plan.sum_step = odd_lines(plan.block_tiles * AS_PANEL), plan.panel_step = odd_lines(plan.slice * AS_PANEL);
    plan.stages.blocks = as_ceil_div(plan.tiles, plan.block_tiles);
    plan.stages.parts = as_ceil_div(plan.block_tiles, PART_TILES) * as_ceil_div(args->channels, PART_CHANNELS);
    plan.stages.packed_floats = as_ceil_div(args->channels, plan.slice) * POINTS * plan.band_step;
    plan.stages.private_floats = TAPS * plan.slice * AS_PANEL + SIDE * plan.panel_step + plan.task_filters / AS_PANEL * POINTS * plan.sum_step;
    return plan;
}

int as_winograd_suits(const as_conv_args *args) {
    return args->kernel_h == 3 && args->kernel_w == 3 && args->channels >= 8 &&
           args->stride_h * args->stride_w * args->dilation_h * args->dilation_w == 1;
}

/* Both costs are in multiply-adds of one vector of filters by one channel. */
int as_winograd_wins(const as_conv_args *args) {
    enum { WEIGHT_COST = 200, TILE_COST = 500, WINDOW_COST = 100 };
    int64_t pixels = args->batch * args->out_h * args->out_w, filters = as_round_up(args->filters + !args->filters, AS_PANEL);
    int64_t tiles = args->batch * as_ceil_div(args->out_h, TILE) * as_ceil_div(args->out_w, TILE);
    return WEIGHT_COST + as_max(tiles, 4) * POINTS + tiles * TILE_COST / filters + tiles * TILE_COST / args->channels <
           pixels * TAPS + pixels * WINDOW_COST / filters;
}

int64_t as_winograd_bytes(const as_conv_args *args, int64_t threads) {
    layout plan = lay_out(args, threads);
    return as_stages_bytes(&plan.stages, threads);
}

void as_winograd(const as_team *team, const as_conv_args *args) {
    layout plan = lay_out(args, team->size);
    as_run_stages(team, &plan.stages);
}
