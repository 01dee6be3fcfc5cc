/* The image's side of Winograd convolution: pixels to points, points to pixels, and the sharing out of the work. */
#include "conv/winograd.h"

enum { MINUS_ONE = 2 };
enum { RUN_TILES = 8, RUN_WIDTH = RUN_TILES * TILE + 2, RUN_CHANNELS = 32, PART_TILES = 16, PART_CHANNELS = 256 };
enum { SLICE = 64, NARROW_SLICE = 32 };
enum { BLOCK_TILES = 132, LEAST_BLOCK_TILES = 66, PACKED_FLOATS = 1 << 20 };

typedef as_winograd_plan layout;

/* Tiles that lie side by side: as many from `tile` on as there are before `end` and the image's edge. */
static as_pixels run_of(const layout *plan, int64_t tile, int64_t end) {
    int64_t line = tile / plan->across, x = tile % plan->across, image = line / plan->down;
    return (as_pixels){image / plan->args->frames.out, image % plan->args->frames.out, line % plan->down * TILE, x * TILE,
                       as_min(RUN_TILES, as_min(end - tile, plan->across - x))};
}

/* The same, on the frame of x that a plane meets. */
static as_pixels input_run(const layout *plan, int64_t tile, int64_t end, int64_t plane) {
    as_pixels run = run_of(plan, tile, end);
    run.frame = as_frame_at(plan->args, run.frame, plane);
    return run;
}

AS_INLINE void evaluate_input(as_vec *to, int64_t to_step, const as_vec *d, int64_t step) {
    as_vec d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
    as_vec even_one = d4 - 4 * d2, odd_one = d3 - 4 * d1, even_two = d4 - d2, odd_two = d3 - d1;
    as_vec first = 4 * (d[0] - d2) + even_two, last = d[5 * step] - d3 - 4 * odd_two;
    to[0] = first, to[5 * to_step] = last;
    to[to_step] = even_one + odd_one, to[2 * to_step] = even_one - odd_one;
    to[3 * to_step] = even_two + 2 * odd_two, to[4 * to_step] = even_two - 2 * odd_two;
}

AS_INLINE void interpolate(as_vec *to, int64_t to_step, const as_vec *m, int64_t step) {
    as_vec even_one = (m[step] + m[2 * step]) * (-1.0f / 6), odd_one = (m[step] - m[2 * step]) * (-1.0f / 6);
    as_vec even_two = m[3 * step] + m[4 * step], odd_two = m[3 * step] - m[4 * step], first = m[0], last = m[5 * step];
    to[0] = even_one + even_two * (1.0f / 24) + first * 0.25f;
    to[to_step] = odd_one + odd_two * (1.0f / 12);
    to[2 * to_step] = even_one + even_two * (1.0f / 6);
    to[3 * to_step] = odd_one + odd_two * (1.0f / 3) + last;
}

/* Where point 0 of a block's tile has the vector of channels from `channel` on, in the first plane. */
static float *a_address(const layout *plan, float *packed, int64_t tile, int64_t channel) {
    return packed + channel / plan->slice * plan->planes * POINTS * plan->a_step + channel % plan->slice * AS_MR +
           as_a_row(tile, as_round_up(as_slice_depth(plan, channel), AS_LANES));
}

static void pack_run(const layout *plan, float *packed, int64_t tile, as_pixels run, int64_t channel, int64_t channels,
                     as_lookahead *ahead) {
    enum { PIXEL = RUN_CHANNELS / AS_LANES, ROW = RUN_WIDTH * PIXEL };
    const as_conv_args *args = plan->args;
    as_vec image[SIDE * ROW];
    as_pixels row = {run.item, run.frame, run.y - args->pad_top, run.x - args->pad_left, run.count * TILE + 2};
    for (int i = 0; i < SIDE; i++, row.y++)
        as_read_pixels((float *)(image + i * ROW), RUN_CHANNELS, args, row, channel, channels);
    int64_t step = plan->a_step / AS_LANES;
    for (int64_t x = 0; x < row.count; x++) {
        as_prefetch_some(ahead);
        for (int64_t j = 0; j * AS_LANES < channels; j++)
            evaluate_input(image + x * PIXEL + j, ROW, image + x * PIXEL + j, ROW);
    }
    int64_t depth = as_round_up(as_slice_depth(plan, channel), AS_LANES);
    float *first = a_address(plan, packed, 0, channel);
    for (int64_t i = 0; i < SIDE; i++)
        for (int64_t t = 0; t < run.count && i != plan->skipped; t++)
            for (int64_t j = 0; j * AS_LANES < channels; j++)
                evaluate_input((as_vec *)(first + as_a_row(tile + t, depth)) + j * AS_MR + i * SIDE * step, step,
                               image + i * ROW + t * TILE * PIXEL + j, PIXEL);
}

static void fetch_inputs(const as_conv_args *args, as_lookahead *ahead, as_pixels run, int64_t channel,
                         int64_t channels) {
    int64_t zoom = args->upsample, top = as_max(0, run.y - args->pad_top) / zoom,
            left = as_max(0, run.x - args->pad_left) / zoom;
    if (run.frame < 0 || run.frame >= args->frames.count) return;
    for (int64_t y = top; y < as_min(top + as_ceil_div(SIDE, zoom), args->height); y++) {
        as_view row = as_view_from(as_image_row(args, run.item, run.frame, y), left, channel);
        as_prefetch_later(ahead, &row, as_min(as_ceil_div(run.count * TILE + 2, zoom), args->width - left), channels);
    }
}

static int64_t tiles_in(const layout *plan, int64_t block) {
    return as_min(plan->block_tiles, plan->tiles - block * plan->block_tiles);
}

static void pack_tiles(const as_stages *stages, int64_t block, int64_t part, float *packed, float *own) {
    const layout *plan = (const layout *)stages;
    int64_t plane = plan->first_plane + part % plan->planes;
    packed += part % plan->planes * POINTS * plan->a_step, part /= plan->planes;
    int64_t channel_parts = as_ceil_div(plan->args->channels, PART_CHANNELS), base = block * plan->block_tiles;
    int64_t first = part % channel_parts * PART_CHANNELS, last = as_min(first + PART_CHANNELS, plan->args->channels);
    int64_t tile = part / channel_parts * PART_TILES, count = tiles_in(plan, block),
            end = as_min(tile + PART_TILES, count);
    if (tile < end && end == count)
        for (int64_t spare = count; spare % AS_MR; spare++)
            for (int64_t c = first; c < last; c += AS_LANES)
                as_zero_block(a_address(plan, packed, spare, c), plan->a_step, POINTS, AS_LANES);
    for (as_pixels run; tile < end; tile += run.count) {
        run = input_run(plan, base + tile, base + end, plane);
        as_lookahead ahead;
        as_prefetch_nothing(&ahead);
        if (base + tile + run.count < plan->tiles)
            fetch_inputs(plan->args, &ahead, input_run(plan, base + tile + run.count, plan->tiles, plane), first,
                         last - first);
        as_set_pace(&ahead, as_ceil_div(last - first, RUN_CHANNELS) * (run.count * TILE + 2));
        for (int64_t c = first; c < last; c += RUN_CHANNELS)
            pack_run(plan, packed, tile, run, c, as_min(RUN_CHANNELS, last - c), &ahead);
    }
}

static void finish_run(const layout *plan, const float *sums, as_pixels run, int64_t filter, int64_t filters) {
    enum { PIXEL = AS_NR_VECTORS, ROW = RUN_TILES * TILE * PIXEL };
    const as_conv_args *args = plan->args;
    as_vec image[TILE * ROW];
    int64_t step = plan->sum_step / AS_LANES;
    int64_t first = ((run.item * args->frames.out + run.frame) * args->out_h + run.y) * args->out_w + run.x;
    int64_t height = as_min(TILE, args->out_h - run.y), width = as_min(run.count * TILE, args->out_w - run.x);
    as_lookahead ahead;
    as_prefetch_nothing(&ahead);
    for (int64_t y = 0; y < height; y++)
        as_prefetch_epilogue(&ahead, &args->epilogue, first + y * args->out_w, filter, width, filters);
    as_set_pace(&ahead, run.count * as_ceil_div(filters, AS_LANES) * SIDE);
    for (int64_t t = 0; t < run.count; t++)
        for (int64_t j = 0; j * AS_LANES < filters; j++) {
            as_vec half[SIDE * TILE];
            for (int i = 0; i < SIDE; i++) {
                as_prefetch_some(&ahead);
                interpolate(half + i * TILE, 1, (const as_vec *)sums + t * PIXEL + j + i * SIDE * step, step);
            }
            for (int x = 0; x < TILE; x++) interpolate(image + (t * TILE + x) * PIXEL + j, ROW, half + x, TILE);
        }
    for (int64_t y = 0; y < height; y++)
        as_run_epilogue(&args->epilogue, (float *)(image + y * ROW), AS_NR, first + y * args->out_w, filter, width,
                  filters);
}

static void multiply_filters(const as_stages *stages, int64_t block, int64_t task, int64_t next, const float *packed,
                             float *own) {
    const layout *plan = (const layout *)stages;
    int64_t tiles = tiles_in(plan, block), base = block * plan->block_tiles;
    int64_t first = task * plan->task_filters, end = as_min(first + plan->task_filters, plan->args->filters);
    float *sums = own + as_weight_floats(plan);
    as_sum_points(plan, sums, own, packed, tiles, first, next * plan->task_filters);
    as_pixels run;
    for (int64_t tile = 0; tile < tiles; tile += run.count) {
        run = run_of(plan, base + tile, base + tiles);
        for (int64_t filter = first; filter < end; filter += AS_NR)
            finish_run(plan, sums + (filter - first) / AS_NR * POINTS * plan->sum_step + tile * AS_NR, run,
                       filter, as_min(AS_NR, end - filter));
    }
}

static layout lay_out(const as_conv_args *args, int64_t threads) {
    layout plan = {.stages = {.pack = pack_tiles, .use = multiply_filters}, .args = args};
    plan.across = as_ceil_div(args->out_w, TILE), plan.down = as_ceil_div(args->out_h, TILE);
    plan.tiles = args->batch * args->frames.out * plan.down * plan.across;
    int64_t end = args->frames.planes; /* a causal convolution of one frame needs only its last plane */
    while (plan.first_plane < end - 1 && as_frame_at(args, args->frames.out - 1, plan.first_plane) < 0)
        plan.first_plane++;
    while (plan.first_plane < end - 1 && as_frame_at(args, 0, end - 1) >= args->frames.count) end--;
    plan.planes = end - plan.first_plane;
    /* After 2x upsampling the input polynomial has the factor 1 + x, so it is 0 at the point -1. */
    plan.skipped = args->upsample % 2 == 0 && args->pad_top % 2 && args->pad_left % 2 ? MINUS_ONE : -1;
    plan.narrow = plan.tiles <= AS_MR || args->filters <= AS_LANES;
    plan.slice = as_even_pieces(args->channels, plan.narrow ? NARROW_SLICE : SLICE, RUN_CHANNELS);
    plan.stages.tasks = as_ceil_div(args->filters, TASK_FILTERS);
    int64_t depth = plan.planes * args->channels;
    int64_t most = as_min(BLOCK_TILES, as_max(LEAST_BLOCK_TILES, PACKED_FLOATS / (POINTS * depth)));
    most = as_min(most, as_max(4 * AS_MR, plan.tiles * plan.stages.tasks / (2 * threads)));
    plan.block_tiles = as_even_pieces(plan.tiles, most, AS_MR);
    plan.a_step = as_odd_lines(plan.block_tiles * plan.slice);
    plan.sum_step = as_odd_lines(plan.block_tiles * AS_NR), plan.panel_step = as_odd_lines(plan.slice * AS_NR);
    plan.stages.blocks = as_ceil_div(plan.tiles, plan.block_tiles);
    plan.task_filters = threads > 1 && plan.stages.blocks * plan.stages.tasks < 6 * threads ? AS_NR : TASK_FILTERS;
    plan.stages.tasks = as_ceil_div(args->filters, plan.task_filters);
    plan.stages.parts = as_ceil_div(plan.block_tiles, PART_TILES) * as_ceil_div(args->channels, PART_CHANNELS);
    plan.stages.parts *= plan.planes;
    plan.stages.packed_floats = as_ceil_div(args->channels, plan.slice) * plan.planes * POINTS * plan.a_step;
    plan.stages.private_floats = as_weight_floats(&plan) + TASK_FILTERS / AS_NR * POINTS * plan.sum_step;
    plan.stages.pack_bytes = 4 * plan.block_tiles * TILE * TILE * depth;
    plan.stages.use_bytes = 4 * args->filters * (plan.block_tiles * TILE * TILE + depth * TAPS);
    return plan;
}

int as_winograd_suits(const as_conv_args *args) {
    return args->kernel_h == 3 && args->kernel_w == 3 && args->channels >= 8 &&
           args->stride_h * args->stride_w * args->dilation_h * args->dilation_w == 1;
}

/* Both costs are in multiply-adds of one vector of filters by one channel. */
int as_winograd_wins(const as_conv_args *args) {
    enum { WEIGHT_COST = 200, TILE_COST = 500, WINDOW_COST = 100 };
    int64_t images = args->batch * args->frames.out, pixels = images * args->out_h * args->out_w;
    int64_t filters = as_round_up(as_max(args->filters, 1), AS_NR);
    int64_t tiles = images * as_ceil_div(args->out_h, TILE) * as_ceil_div(args->out_w, TILE);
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
