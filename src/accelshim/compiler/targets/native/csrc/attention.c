/* Flash attention. A task takes some queries of one head through all the keys, a block at a time, with a running
   softmax.

   Scores and results are kept transposed, with a query to each lane. So the softmax never works across lanes, and a
   head of any size needs no padding: the queries and the weights are panels, and the keys and the values are bands. */
#include "attention.h"

#include "multiply.h"
#include "team.h"
#include "vec_math.h"

enum {
    THIN_QUERIES = AS_PANEL / 8,
    KEY_BLOCK = 96,
    MOST_QUERIES = 768,
    TASK_FLOATS = AS_LANES * 8192,
    TASKS_PER_THREAD = 4
};

static as_view head_view(const as_tensor4 *tensor, int64_t item, int64_t head) {
    void *data = tensor->data
                     ? as_offset(tensor->data, item * tensor->strides[0] + head * tensor->strides[1], tensor->dtype)
                     : 0;
    return (as_view){data, tensor->dtype, tensor->strides[2], tensor->strides[3]};
}

as_head as_head_at(const as_attention_args *args, int64_t index) {
    int64_t item = index / args->heads, head = index % args->heads, kv_head = head / (args->heads / args->kv_heads);
    return (as_head){head_view(&args->query, item, head), head_view(&args->key, item, kv_head),
                     head_view(&args->value, item, kv_head), head_view(&args->mask, item, head),
                     head_view(&args->out, item, head)};
}

int64_t as_visible_keys(const as_attention_args *args, const as_head *head, int64_t query) {
    int64_t keys = args->causal ? as_min(args->keys, query + 1) : args->keys, count = keys;
    if (!head->mask.data) return keys;
    as_view row = as_view_from(head->mask, query, 0);
    if (row.dtype == AS_BOOL) {
        const uint8_t *attends = row.data;
        for (uint64_t eight; row.col_stride == 1 && count >= 8; count -= 8) {
            __builtin_memcpy(&eight, attends + count - 8, 8);
            if (eight) break;
        }
        while (count && !attends[(count - 1) * row.col_stride]) count--;
        return count;
    }
    /* Models write the lowest float for "masked". That hides a key only if some other key is not masked. */
    while (count && as_get(row.data, (count - 1) * row.col_stride, row.dtype) < -1e30f) count--;
    return count ? count : keys;
}

void as_read_mask(float *to, const as_view *mask, int64_t query, int64_t key, int64_t count) {
    typedef uint8_t flags __attribute__((vector_size(AS_LANES), aligned(1), may_alias));
    as_view row = as_view_from(*mask, query, key);
    if (row.dtype != AS_BOOL) {
        as_read_block(to, 0, AS_LANES, &row, 1, count);
        return;
    }
    const uint8_t *attends = row.data;
    int64_t i = 0;
    for (; row.col_stride == 1 && i + AS_LANES <= count; i += AS_LANES) {
        as_uvec wide = as_extend(__builtin_convertvector(*(const flags *)(attends + i), as_hvec));
        as_store(to + i, as_select(wide == 0, as_splat(-AS_INFINITY), (as_vec){0}));
    }
    for (; i < count || i % AS_LANES; i++) to[i] = i < count && attends[i * row.col_stride] ? 0 : -AS_INFINITY;
}

/* Where things are in a thread's workspace, in floats. What belongs to a panel of queries repeats every `state`. */
typedef struct {
    int64_t task_queries, head_tasks;
    int64_t keys, values, scores, mask, states, floats;
    int64_t state, peaks, totals, sums; /* the queries come first */
} layout;

static layout lay_out(const as_attention_args *args, int64_t threads) {
    layout at = {0};
    int64_t value_rows = as_round_up(args->value_depth, AS_BAND);
    at.peaks = args->depth * AS_PANEL, at.totals = at.peaks + AS_PANEL, at.sums = at.totals + AS_PANEL;
    at.state = at.sums + as_round_up(value_rows, AS_LANES) * AS_PANEL;

    int64_t panels = as_ceil_div(args->queries, AS_PANEL);
    int64_t most = as_max(128 / AS_PANEL, as_min(MOST_QUERIES / AS_PANEL, TASK_FLOATS / at.state));
    int64_t wanted = threads > 1 ? as_ceil_div(TASKS_PER_THREAD * threads, as_max(1, args->batch * args->heads)) : 1;
    int64_t task_panels = as_max(1, as_ceil_div(panels, as_max(wanted, as_ceil_div(panels, most))));
    at.task_queries = task_panels * AS_PANEL, at.head_tasks = as_ceil_div(panels, task_panels);

    at.values = at.keys + KEY_BLOCK * as_round_up(args->depth, AS_LANES);
    at.scores = at.values + KEY_BLOCK * value_rows;
    at.mask = at.scores + KEY_BLOCK * AS_PANEL;
    at.states = at.mask + KEY_BLOCK * AS_PANEL;
    at.floats = at.states + task_panels * at.state;
    return at;
}

static as_view transposed(as_view view) { return (as_view){view.data, view.dtype, view.col_stride, view.row_stride}; }

static void scale_rows(float *panel, int64_t rows, const as_vec factors[AS_PANEL_VECTORS]) {
    for (as_vec *row = (as_vec *)panel; rows--; row += AS_PANEL_VECTORS)
        AS_UNROLL for (int j = 0; j < AS_PANEL_VECTORS; j++) row[j] *= factors[j];
}

typedef struct {
    int64_t query, queries, key, keys;
} tile;

static void add_mask(float *scores, float *staged, const as_view *mask, tile part) {
    if (mask->row_stride == 0) {
        as_read_mask(staged, mask, 0, part.key, part.keys);
        for (int64_t i = 0; i < part.keys; i++)
            if (staged[i] != 0)
                AS_UNROLL for (int j = 0; j < AS_PANEL_VECTORS; j++)
                    ((as_vec *)(scores + i * AS_PANEL))[j] += staged[i];
        return;
    }
    for (int64_t first = 0; first < part.queries; first += AS_LANES) {
        int64_t count = as_min(AS_LANES, part.queries - first);
        as_vec columns[KEY_BLOCK];
        for (int64_t i = 0; i < count; i++)
            as_read_mask(staged + i * KEY_BLOCK, mask, part.query + first + i, part.key, part.keys);
        as_read_block((float *)columns, AS_LANES, 0, &(as_view){staged, AS_F32, 1, KEY_BLOCK}, part.keys, count);
        for (int64_t i = 0; i < part.keys; i++) *(as_vec *)(scores + i * AS_PANEL + first) += columns[i];
    }
}

static void hide_future(float *scores, tile part) {
    for (int64_t i = as_max(0, part.query + 1 - part.key); i < part.keys; i++)
        for (int64_t j = 0; j < AS_PANEL; j += AS_LANES) {
            as_vec *score = (as_vec *)(scores + i * AS_PANEL + j);
            as_ivec future = as_lane_index() < (int32_t)(part.key + i - part.query - j);
            *score = as_select(future, as_splat(-AS_INFINITY), *score);
        }
}

/* Turns scores into weights. `decays` gets what the sums so far must be multiplied by. */
static void weigh(as_vec *scores, int64_t keys, as_vec *peaks, as_vec *totals, as_vec *decays) {
    as_vec peak[AS_PANEL_VECTORS];
    AS_UNROLL for (int j = 0; j < AS_PANEL_VECTORS; j++) peak[j] = peaks[j];
    for (int64_t i = 0; i < keys; i++)
        AS_UNROLL for (int j = 0; j < AS_PANEL_VECTORS; j++)
            peak[j] = as_greater(peak[j], scores[i * AS_PANEL_VECTORS + j]);
    for (int j = 0; j < AS_PANEL_VECTORS; j++) {
        as_vec base = as_softmax_base(peak[j]), total = {0};
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < keys; i++)
            total += scores[i * AS_PANEL_VECTORS + j] = as_exp_bounded(scores[i * AS_PANEL_VECTORS + j] - base);
        decays[j] = as_exp_bounded(peaks[j] - base);
        totals[j] = totals[j] * decays[j] + total;
        peaks[j] = peak[j];
    }
}

static void attend(const as_attention_args *args, const layout *at, float *own, const as_head *head, float *state,
                   tile part, as_lookahead *ahead) {
    float *scores = own + at->scores;
    as_vec decays[AS_PANEL_VECTORS];
    as_multiply(scores, AS_PANEL, 0, own + at->keys, part.keys, state, args->depth, ahead);
    if (head->mask.data) add_mask(scores, own + at->mask, &head->mask, part);
    if (args->causal) hide_future(scores, part);
    weigh((as_vec *)scores, part.keys, (as_vec *)(state + at->peaks), (as_vec *)(state + at->totals), decays);
    if (part.key) scale_rows(state + at->sums, args->value_depth, decays);
    as_multiply(state + at->sums, AS_PANEL, part.key > 0, own + at->values, args->value_depth, scores, part.keys,
                ahead);
}

static void start_panel(const as_attention_args *args, const layout *at, float *state, as_view query, int64_t queries) {
    as_vec scales[AS_PANEL_VECTORS];
    query = transposed(query);
    as_pack_panel(state, &query, args->depth, queries);
    for (int j = 0; j < AS_PANEL_VECTORS; j++) {
        scales[j] = as_splat((float)args->scale);
        ((as_vec *)(state + at->peaks))[j] = as_splat(-AS_INFINITY), ((as_vec *)(state + at->totals))[j] = (as_vec){0};
    }
    scale_rows(state, args->depth, scales);
    as_zero_block(state + at->sums, AS_PANEL, args->value_depth, AS_PANEL);
}

static void finish_panel(const as_attention_args *args, const layout *at, float *state, as_view out, int64_t queries) {
    as_vec scales[AS_PANEL_VECTORS];
    for (int j = 0; j < AS_PANEL_VECTORS; j++) scales[j] = as_softmax_scale(((as_vec *)(state + at->totals))[j]);
    scale_rows(state + at->sums, args->value_depth, scales);
    out = transposed(out);
    as_write_block(&out, state + at->sums, AS_PANEL, args->value_depth, queries);
}

/* The queries of one head from `first` on. */
typedef struct {
    as_head head;
    int64_t first;
} task;

static task task_at(const as_attention_args *args, const layout *at, int64_t index) {
    int64_t last_first = at->head_tasks - 1 - index % at->head_tasks; /* under a causal mask the last are the longest */
    return (task){as_head_at(args, index / at->head_tasks), last_first * at->task_queries};
}

static void fetch_start(const as_attention_args *args, const layout *at, as_lookahead *ahead, const task *next) {
    as_view query = as_view_from(next->head.query, next->first, 0);
    as_fetch_later(ahead, &query, as_min(at->task_queries, args->queries - next->first), args->depth);
    as_fetch_later(ahead, &next->head.key, as_min(KEY_BLOCK, args->keys), args->depth);
    as_fetch_later(ahead, &next->head.value, as_min(KEY_BLOCK, args->keys), args->value_depth);
}

static void run_task(const as_attention_args *args, const layout *at, float *own, const task *self,
                     const task *following) {
    const as_head *head = &self->head;
    int64_t first = self->first;
    as_view out_rows = as_view_from(head->out, first, 0);
    int64_t end = as_min(first + at->task_queries, args->queries), panels = as_ceil_div(end - first, AS_PANEL);
    int64_t visible[MOST_QUERIES / AS_PANEL] = {0}, keys = 0;
    int alike = !head->mask.data || (head->mask.row_stride == 0 && !args->causal); /* then the last query sees most */
    for (int64_t p = 0; p < panels; p++) {
        int64_t query = first + p * AS_PANEL, queries = as_min(AS_PANEL, end - query);
        start_panel(args, at, own + at->states + p * at->state, as_view_from(head->query, query, 0), queries);
        for (int64_t i = alike ? queries - 1 : 0; i < queries; i++)
            visible[p] = as_max(visible[p], as_visible_keys(args, head, query + i));
        keys = as_max(keys, visible[p]);
    }
    for (int64_t key = 0; key < keys; key += KEY_BLOCK) {
        int64_t count = as_min(KEY_BLOCK, keys - key), next = as_min(KEY_BLOCK, keys - key - count);
        as_view key_rows = as_view_from(head->key, key, 0), value_rows = transposed(as_view_from(head->value, key, 0));
        as_pack_bands(own + at->keys, &key_rows, count, args->depth);
        as_pack_bands(own + at->values, &value_rows, args->value_depth, count);
        key_rows = as_view_from(head->key, key + count, 0), value_rows = as_view_from(head->value, key + count, 0);
        as_lookahead ahead;
        as_fetch_nothing(&ahead);
        as_fetch_later(&ahead, &key_rows, next, args->depth);
        as_fetch_later(&ahead, &value_rows, next, args->value_depth);
        if (!next) as_fetch_later(&ahead, &out_rows, end - first, args->value_depth);
        if (!next && following) fetch_start(args, at, &ahead, following);
        as_set_pace(&ahead, panels * (as_fetch_calls(count, args->depth) + as_fetch_calls(args->value_depth, count)));
        for (int64_t p = 0; p < panels; p++) {
            tile part = {first + p * AS_PANEL, as_min(AS_PANEL, end - first - p * AS_PANEL), key, count};
            if (key < visible[p]) attend(args, at, own, head, own + at->states + p * at->state, part, &ahead);
        }
    }
    for (int64_t p = 0, query = first; p < panels; p++, query += AS_PANEL)
        finish_panel(args, at, own + at->states + p * at->state, as_view_from(head->out, query, 0),
                     as_min(AS_PANEL, end - query));
}

int64_t as_attention_workspace(const void *pointer, int64_t threads) {
    const as_attention_args *args = pointer;
    if (args->queries <= THIN_QUERIES) return as_thin_attention_bytes(args, threads);
    return 4 * threads * lay_out(args, threads).floats;
}

void as_attention(const as_team *team, const void *pointer) {
    const as_attention_args *args = pointer;
    if (args->queries <= THIN_QUERIES) {
        as_thin_attention(team, args);
        return;
    }
    layout at = lay_out(args, team->size);
    float *own = (float *)team->workspace + team->id * at.floats;
    int64_t tasks = args->batch * args->heads * at.head_tasks;
    for (int64_t index = team->id; index < tasks;) {
        int64_t next = as_claim_early(team, index, tasks);
        int known = next >= 0 && next < tasks;
        task self = task_at(args, &at, index), following = task_at(args, &at, known ? next : index);
        run_task(args, &at, own, &self, known ? &following : 0);
        index = next >= 0 ? next : as_next_task(team);
    }
}
