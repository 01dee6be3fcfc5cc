/* Decode attention, for a few queries. Keys and values are read only as far as the mask lets a query see. The query
   heads that share a key head take each block of it in turn, so it is read and widened once.

   The keys are cut into segments of one fixed length. Each has a softmax of its own, and they are merged in order. So
   threads can share a head's keys, and the result is the same whether they do or not. */
#include "attention/attention.h"

#include "vec_math.h"

enum { KEY_BLOCK = 64, SEGMENT = 4 * KEY_BLOCK, MOST_ROWS = 8, KEY_TILE = 4, VALUE_VECTORS = 4 };

/* A softmax over some keys: the greatest score, the sum of the weights, and the weighted sum of the values. */
typedef struct {
    float peak, total;
    _Alignas(AS_LINE) float sums[];
} softmax;

/* One query of one head, with the running softmax of a segment. */
typedef struct {
    as_head head;
    int64_t query, first_key, visible;
    float decay, *vector, *weights;
    softmax *part;
} row;

static int64_t softmax_floats(const as_attention_args *args) {
    return (int64_t)sizeof(softmax) / 4 + as_round_up(args->value_depth, 16);
}

/* A row's weights, its query, and the softmaxes of its first segment and of a later one. */
static int64_t row_floats(const as_attention_args *args) {
    return KEY_BLOCK + as_round_up(args->depth, 16) + 2 * softmax_floats(args);
}

int64_t as_decode_floats(const as_attention_args *args) {
    return MOST_ROWS * row_floats(args) + KEY_BLOCK * as_round_up(as_max(args->depth, args->value_depth), 16);
}

/* Rows of floats in whole vectors, `step` apart. */
typedef struct {
    const float *data;
    int64_t step, count;
} block;

static block read_block(float *staged, const as_attention_args *args, const as_head *head, enum as_half half,
                        int64_t first, int64_t count) {
    int64_t depth = half == AS_KEYS ? args->depth : args->value_depth, step = as_round_up(depth, 16);
    for (int64_t done = 0, run; done < count; done += run) {
        run = count - done;
        as_view from = as_run_at(args, head, half, first + done, &run);
        if (run == count && from.dtype == AS_F32 && depth % AS_LANES == 0)
            return (block){from.data, from.row_stride, count};
        as_read_block(staged + done * step, step, &from, run, depth);
    }
    return (block){staged, step, count};
}

static void score(const row *self, block keys, int64_t depth, as_lookahead *ahead) {
    const float *query = self->vector;
    for (int64_t first = 0; first < keys.count; first += KEY_TILE) {
        as_vec sum[KEY_TILE] = {0};
        const float *key[KEY_TILE];
        as_prefetch_some(ahead);
        AS_UNROLL for (int i = 0; i < KEY_TILE; i++) key[i] = keys.data + as_min(first + i, keys.count - 1) * keys.step;
        for (int64_t at = 0; at < depth; at += AS_LANES) {
            AS_UNROLL for (int i = 0; i < KEY_TILE; i++) sum[i] += as_load(query + at) * as_load(key[i] + at);
        }
        as_vec total = as_sum_four(sum);
        __builtin_memcpy(self->weights + first, &total, KEY_TILE * sizeof(float));
    }
}

AS_INLINE void mix_vectors(const row *self, block values, int64_t at, int vectors, as_lookahead *ahead) {
    as_vec sum[VALUE_VECTORS] = {0}, *old = (as_vec *)(self->part->sums + at);
    const float *value = values.data + at, *weights = self->weights;
    for (int64_t i = 0; i < values.count; i++, value += values.step) {
        if (i % KEY_TILE == 0) as_prefetch_some(ahead);
        AS_UNROLL for (int j = 0; j < vectors; j++) sum[j] += weights[i] * as_load(value + j * AS_LANES);
    }
    AS_UNROLL for (int j = 0; j < vectors; j++) old[j] = old[j] * self->decay + sum[j];
}

static void mix(const row *self, block values, int64_t depth, as_lookahead *ahead) {
    int64_t at = 0;
    for (; at + (VALUE_VECTORS - 1) * AS_LANES < depth; at += VALUE_VECTORS * AS_LANES)
        mix_vectors(self, values, at, VALUE_VECTORS, ahead);
    for (; at < depth; at += AS_LANES) mix_vectors(self, values, at, 1, ahead);
}

/* Turns scores into weights. The decay is what the sums so far must be multiplied by. */
static void weigh(row *self, int64_t key, int64_t keys) {
    float *scores = self->weights;
    _Alignas(64) float added[KEY_BLOCK];
    const as_view *mask = &self->head.mask;
    if (mask->data) as_read_mask(added, mask, self->query, key, keys);
    as_vec peak = as_splat(self->part->peak), total = {0};
    int32_t hidden = (int32_t)AS_CLAMP(self->first_key - key, 0, KEY_BLOCK); /* by the window */
    for (int64_t i = 0; i < keys; i += AS_LANES) {
        as_vec x = mask->data ? as_load(scores + i) + as_load(added + i) : as_load(scores + i);
        as_ivec index = as_lane_index() + (int32_t)i;
        x = as_select((index < (int32_t)keys) & (index >= hidden), x, as_splat(-AS_INFINITY));
        as_store(scores + i, x);
        peak = as_greater(peak, x);
    }
    peak = as_splat(as_max_lanes(peak));
    as_vec base = as_softmax_base(peak);
    for (int64_t i = 0; i < keys; i += AS_LANES)
        total += *(as_vec *)(scores + i) = as_exp_bounded(as_load(scores + i) - base);
    self->decay = as_exp_bounded(self->part->peak - base)[0];
    self->part->peak = peak[0], self->part->total = self->part->total * self->decay + as_sum_lanes(total);
}

/* One block of the `keys` that any of the rows sees. */
static void attend(const as_attention_args *args, row *rows, int64_t count, int64_t first, int64_t keys,
                   float *staged) {
    const as_head *head = &rows->head;
    int64_t size = as_min(KEY_BLOCK, keys - first), next = as_min(KEY_BLOCK, keys - first - size);
    as_lookahead ahead;
    as_prefetch_nothing(&ahead);
    as_prefetch_run(&ahead, args, head, AS_VALUES, first, size);
    as_prefetch_run(&ahead, args, head, AS_KEYS, first + size, next);
    as_set_pace(&ahead, 2 * count * size / KEY_TILE);

    block part = read_block(staged, args, head, AS_KEYS, first, size);
    for (row *self = rows; self < rows + count; self++) {
        part.count = as_min(size, self->visible - first);
        score(self, part, args->depth, &ahead);
        if (part.count > 0) weigh(self, first, part.count);
    }
    part = read_block(staged, args, head, AS_VALUES, first, size);
    for (row *self = rows; self < rows + count; self++) {
        part.count = as_min(size, self->visible - first);
        if (part.count > 0) mix(self, part, args->value_depth, &ahead);
    }
}

static row start_row(const as_attention_args *args, int64_t index, float *memory) {
    row self = {.head = as_head_at(args, index / args->queries), .query = index % args->queries};
    self.weights = memory, self.vector = memory + KEY_BLOCK;
    self.first_key = as_first_key(args, self.query);
    self.visible = as_visible_keys(args, &self.head, self.query);
    as_view query = as_view_from(self.head.query, self.query, 0);
    as_read_block(self.vector, 0, &query, 1, args->depth);
    for (int64_t i = 0; i < args->depth; i += AS_LANES) *(as_vec *)(self.vector + i) *= (float)args->scale;
    return self;
}

/* Starts the `count` rows from `first` on, which share a key head. Returns how many keys any of them sees. */
static int64_t start_rows(const as_attention_args *args, row *rows, int64_t first, int64_t count, float *own) {
    int64_t keys = 0;
    for (int64_t i = 0; i < count; i++) {
        rows[i] = start_row(args, first + i, own + i * row_floats(args));
        keys = as_max(keys, rows[i].visible);
    }
    return keys;
}

/* Fills each row's `part` with the softmax of the segment that starts at key `first`. */
AS_OUTLINE void attend_segment(const as_attention_args *args, row *rows, int64_t count, int64_t first, int64_t keys,
                               float *own) {
    for (row *self = rows; self < rows + count; self++) {
        self->part->peak = -AS_INFINITY, self->part->total = 0;
        as_zero_block(self->part->sums, 0, 1, args->value_depth);
    }
    for (int64_t key = first; key < as_min(keys, first + SEGMENT); key += KEY_BLOCK)
        attend(args, rows, count, key, keys, own + MOST_ROWS * row_floats(args));
}

/* A segment past the row's last key has no weight, and is left out. */
AS_OUTLINE void merge(softmax *to, const softmax *later, int64_t depth) {
    if (later->total == 0) return;
    as_vec peak = as_maximum(as_splat(to->peak), as_splat(later->peak)), base = as_softmax_base(peak);
    as_vec old = as_exp_bounded(to->peak - base), new = as_exp_bounded(later->peak - base);
    for (int64_t i = 0; i < depth; i += AS_LANES)
        as_store(to->sums + i, as_load(to->sums + i) * old + as_load(later->sums + i) * new);
    to->peak = peak[0], to->total = to->total * old[0] + later->total * new[0];
}

static void finish_row(const as_attention_args *args, as_view out, softmax *all) {
    as_vec scale = as_softmax_scale(as_splat(all->total));
    for (int64_t i = 0; i < args->value_depth; i += AS_LANES) *(as_vec *)(all->sums + i) *= scale;
    as_write_block(&out, all->sums, 0, 1, args->value_depth);
}

/* Beams all attend to one encoder's keys. As the queries of one item, they share each block of those. */
static as_attention_args fold_batch(as_attention_args args) {
    if (args.queries != 1 || args.causal || args.key.strides[0] || args.value.strides[0]) return args;
    args.queries = args.batch, args.batch = 1;
    args.query.strides[2] = args.query.strides[0];
    args.mask.strides[2] = args.mask.strides[0];
    args.out.strides[2] = args.out.strides[0];
    return args;
}

static int64_t row_count(const as_attention_args *args) { return args->batch * args->heads * args->queries; }
static int64_t sharing_rows(const as_attention_args *args) { return args->heads / args->kv_heads * args->queries; }

static softmax *own_softmax(const as_attention_args *args, const row *self, int is_later) {
    return (softmax *)(self->vector + as_round_up(args->depth, 16) + is_later * softmax_floats(args));
}

void as_decode_rows(const as_attention_args *args, as_range share, float *own) {
    for (int64_t first = share.begin, count; first < share.end; first += count) {
        row rows[MOST_ROWS];
        count = as_min(as_min(MOST_ROWS, share.end - first), sharing_rows(args) - first % sharing_rows(args));
        int64_t keys = start_rows(args, rows, first, count, own);
        for (int64_t key = 0; key == 0 || key < keys; key += SEGMENT) {
            for (int64_t i = 0; i < count; i++) rows[i].part = own_softmax(args, &rows[i], key > 0);
            attend_segment(args, rows, count, key, keys, own);
            for (int64_t i = 0; key && i < count; i++) merge(own_softmax(args, &rows[i], 0), rows[i].part, args->value_depth);
        }
        for (row *self = rows; self < rows + count; self++)
            finish_row(args, as_view_from(self->head.out, self->query, 0), own_softmax(args, self, 0));
    }
}

static float *own_memory(const as_team *team, const as_attention_args *args) {
    return (float *)team->workspace + team->id * as_decode_floats(args);
}

static void attend_rows(const as_team *team, const void *args, as_task task) {
    as_decode_rows(args, as_split(task, row_count(args), 1), own_memory(team, args));
}

/* With few key heads, a task is one segment for some of the rows that share one. A second phase merges the segments. */

static int64_t segment_count(const as_attention_args *args) { return as_ceil_div(args->keys, SEGMENT); }

static int shares_keys(const as_attention_args *args, int64_t threads) {
    return threads > 1 && segment_count(args) > 1 && args->batch * args->kv_heads < 4 * threads;
}

static softmax *shared_softmax(const as_team *team, const as_attention_args *args, int64_t index, int64_t segment) {
    float *first = (float *)team->workspace + team->size * as_decode_floats(args);
    return (softmax *)(first + (index * segment_count(args) + segment) * softmax_floats(args));
}

static void attend_one_segment(const as_team *team, const void *args, as_task task) {
    int64_t sharing = sharing_rows(args), lots = as_ceil_div(sharing, MOST_ROWS), segment = task.index % segment_count(args);
    int64_t lot = task.index / segment_count(args), inside = lot % lots * MOST_ROWS, first = lot / lots * sharing + inside;
    int64_t count = as_min(MOST_ROWS, sharing - inside);
    row rows[MOST_ROWS];
    int64_t keys = start_rows(args, rows, first, count, own_memory(team, args));
    for (int64_t i = 0; i < count; i++) rows[i].part = shared_softmax(team, args, first + i, segment);
    attend_segment(args, rows, count, segment * SEGMENT, keys, own_memory(team, args));
}

static void merge_rows(const as_team *team, const void *pointer, as_task task) {
    const as_attention_args *args = pointer;
    as_range share = as_split(task, row_count(args), 1);
    for (int64_t index = share.begin; index < share.end; index++) {
        softmax *all = shared_softmax(team, args, index, 0);
        for (int64_t segment = 1; segment < segment_count(args); segment++)
            merge(all, shared_softmax(team, args, index, segment), args->value_depth);
        finish_row(args, as_view_from(as_head_at(args, index / args->queries).out, index % args->queries, 0), all);
    }
}

static int64_t shared_bytes(const as_attention_args *args) {
    return 4 * row_count(args) * segment_count(args) * softmax_floats(args);
}

int64_t as_decode_bytes(const as_attention_args *given, int64_t threads) {
    const as_attention_args args = fold_batch(*given);
    return 4 * threads * as_decode_floats(&args) + (shares_keys(&args, threads) ? shared_bytes(&args) : 0);
}

void as_decode_attention(const as_team *team, const as_attention_args *given) {
    const as_attention_args folded = fold_batch(*given), *args = &folded;
    if (row_count(args) == 0) return;
    int64_t bytes = as_key_bytes(args);
    if (!shares_keys(args, team->size)) { /* each of the rows that share a key works on it */
        as_share(team, attend_rows, args, as_tasks_for(team, row_count(args), bytes * sharing_rows(args)), bytes);
        return;
    }
    int64_t lots = args->batch * args->kv_heads * as_ceil_div(sharing_rows(args), MOST_ROWS);
    as_share(team, attend_one_segment, args, lots * segment_count(args), bytes);
    as_share_evenly(team, merge_rows, args, row_count(args), shared_bytes(args));
}
