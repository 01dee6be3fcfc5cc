/* Attention of a few queries. Keys and values are read in place, and only as far as the mask lets a query see. The query
   heads that share a key head take each block of it in turn, while it is in cache. */
#include "attention.h"

#include "vec_math.h"

enum { KEY_BLOCK = 64, MOST_ROWS = 8, VALUE_VECTORS = 4, FETCH_AHEAD_KEYS = 16 };

/* One query of one head, with its running softmax. */
typedef struct {
    as_head head;
    int64_t query, visible;
    float peak, total, *vector, *sums;
} row;

static int64_t row_floats(const as_attention_args *args) {
    return as_round_up(args->depth, 16) + as_round_up(args->value_depth, 16);
}

int64_t as_thin_attention_bytes(const as_attention_args *args, int64_t threads) {
    return 4 * threads * MOST_ROWS * row_floats(args);
}

AS_INLINE void fetch_ahead(const void *p, int64_t index, int64_t stride, int64_t dtype) {
    __builtin_prefetch((const void *)((uintptr_t)p + (index + FETCH_AHEAD_KEYS * stride) * as_size_of(dtype)));
}

AS_INLINE void score(float *scores, const float *query, const as_view *key, int64_t keys, int64_t depth, int64_t dtype) {
    for (int64_t first = 0; first < keys; first += 4) {
        as_vec sum[4] = {0};
        int64_t starts[4], at = 0;
        AS_UNROLL for (int i = 0; i < 4; i++) starts[i] = as_min(first + i, keys - 1) * key->row_stride;
        for (; at + AS_LANES <= depth; at += AS_LANES)
            AS_UNROLL for (int i = 0; i < 4; i++) {
                fetch_ahead(key->data, starts[i] + at, key->row_stride, dtype);
                sum[i] += as_load(query + at) * as_read(key->data, starts[i] + at, dtype);
            }
        as_vec total = as_sum_four(sum);
        __builtin_memcpy(scores + first, &total, 16);
    }
    for (int64_t at = depth / AS_LANES * AS_LANES; at < depth; at++)
        for (int64_t i = 0; i < keys; i++) scores[i] += query[at] * as_get(key->data, i * key->row_stride + at, dtype);
}

AS_INLINE void mix(float *sums, float decay, const float *weights, const as_view *value, int64_t keys, int64_t depth,
                   int64_t dtype) {
    int64_t at = 0, stride = value->row_stride;
    for (; at + VALUE_VECTORS * AS_LANES <= depth; at += VALUE_VECTORS * AS_LANES) {
        as_vec sum[VALUE_VECTORS] = {0}, *old = (as_vec *)(sums + at);
        for (int64_t i = 0; i < keys; i++)
            AS_UNROLL for (int j = 0; j < VALUE_VECTORS; j++) {
                if (j * AS_LANES * as_size_of(dtype) % 64 == 0) fetch_ahead(value->data, i * stride + at + j * AS_LANES, stride, dtype);
                sum[j] += weights[i] * as_read(value->data, i * stride + at + j * AS_LANES, dtype);
            }
        AS_UNROLL for (int j = 0; j < VALUE_VECTORS; j++) old[j] = old[j] * decay + sum[j];
    }
    for (; at < depth; at += AS_LANES) {
        as_vec sum = as_load(sums + at) * decay;
        for (int64_t i = 0; i < keys; i++) sum += weights[i] * as_read_part(value->data, i * stride + at, depth - at, dtype);
        as_store(sums + at, sum);
    }
}

/* Turns scores into weights, and returns what the sums so far must be multiplied by. */
static float weigh(row *self, float *scores, int64_t key, int64_t keys) {
    _Alignas(64) float added[KEY_BLOCK];
    const as_view *mask = &self->head.mask;
    if (mask->data) as_read_mask(added, mask, self->query, key, keys);
    as_vec peak = as_splat(self->peak), total = {0};
    for (int64_t i = 0; i < keys; i += AS_LANES) {
        as_vec x = mask->data ? as_load(scores + i) + as_load(added + i) : as_load(scores + i);
        x = as_select(as_lane_index() < (int32_t)(keys - i), x, as_splat(-AS_INFINITY));
        as_store(scores + i, x);
        peak = as_greater(peak, x);
    }
    peak = as_splat(as_max_lanes(peak));
    as_vec base = as_softmax_base(peak);
    for (int64_t i = 0; i < keys; i += AS_LANES) total += *(as_vec *)(scores + i) = as_exp_quick(as_load(scores + i) - base);
    float decay = as_exp_quick(self->peak - base)[0];
    self->peak = peak[0], self->total = self->total * decay + as_sum_lanes(total);
    return decay;
}

static void attend(const as_attention_args *args, row *self, int64_t first) {
    _Alignas(64) float scores[KEY_BLOCK];
    int64_t keys = as_min(KEY_BLOCK, self->visible - first);
    as_view key = as_view_from(self->head.key, first, 0), value = as_view_from(self->head.value, first, 0);
    AS_WITH_DTYPE(key.dtype, score, scores, self->vector, &key, keys, args->depth);
    float decay = weigh(self, scores, first, keys);
    AS_WITH_DTYPE(value.dtype, mix, self->sums, decay, scores, &value, keys, args->value_depth);
}

static row start_row(const as_attention_args *args, int64_t index, float *memory) {
    row self = {as_head_at(args, index / args->queries), index % args->queries, 0, -AS_INFINITY, 0, memory,
                memory + as_round_up(args->depth, 16)};
    self.visible = as_visible_keys(args, &self.head, self.query);
    as_view query = as_view_from(self.head.query, self.query, 0);
    as_read_block(self.vector, 0, AS_LANES, &query, 1, args->depth);
    for (int64_t i = 0; i < args->depth; i += AS_LANES) *(as_vec *)(self.vector + i) *= (float)args->scale;
    as_zero_block(self.sums, 0, 1, args->value_depth);
    return self;
}

static void finish_row(const as_attention_args *args, const row *self) {
    as_view out = as_view_from(self->head.out, self->query, 0);
    as_vec scale = as_softmax_scale(as_splat(self->total));
    for (int64_t i = 0; i < args->value_depth; i += AS_LANES) *(as_vec *)(self->sums + i) *= scale;
    as_write_block(&out, self->sums, 0, 1, args->value_depth);
}

void as_thin_attention(const as_team *team, const as_attention_args *args) {
    as_range share = as_split(team, args->batch * args->heads * args->queries, 1);
    float *own = (float *)team->workspace + team->id * MOST_ROWS * row_floats(args);
    for (int64_t first = share.begin, count; first < share.end; first += count) {
        row rows[MOST_ROWS];
        int64_t sharing = args->heads / args->kv_heads * args->queries, keys = 0;
        count = as_min(as_min(MOST_ROWS, share.end - first), sharing - first % sharing);
        for (int64_t i = 0; i < count; i++) {
            rows[i] = start_row(args, first + i, own + i * row_floats(args));
            keys = as_max(keys, rows[i].visible);
        }
        for (int64_t key = 0; key < keys; key += KEY_BLOCK)
            for (int64_t i = 0; i < count; i++)
                if (key < rows[i].visible) attend(args, &rows[i], key);
        for (int64_t i = 0; i < count; i++) finish_row(args, &rows[i]);
    }
}
