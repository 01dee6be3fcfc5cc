/* Flash attention. A task takes some queries of one head through all the keys, a block at a time, with a running
   softmax.

   Scores and results are kept transposed, with a query to each lane. So the softmax never works across lanes, and a
   head of any size needs no padding: queries and softmax weights are B panels, and keys and values are A panels. With
   the bfloat16 dot product ("paired"), the first product pairs neighbours along the depth, and the second pairs
   neighbouring keys. */
#include "attention/attention.h"

#include "vec_math.h"

enum {
    KEY_BLOCK = 96,
    MOST_QUERIES = 768,
    TASK_FLOATS = AS_LANES * 8192,
    TASKS_PER_THREAD = 8
};

/* Where things are in a thread's workspace, in floats. What belongs to a panel of queries repeats every `state`. */
typedef struct {
    int64_t task_queries, head_tasks;
    int64_t paired, depth; /* the depth counts floats, each of which may be a pair */
    int64_t keys, values, scores, mask, joined, states, floats;
    int64_t most_floats; /* for any number of queries */
    int64_t state, peaks, totals, sums; /* the queries come first */
} layout;

static int is_paired(const as_attention_args *args) {
    as_view query = {0, args->query.dtype, args->query.strides[2], 1};
    as_view key = {0, args->key.dtype, args->key.strides[2] | args->new_key.strides[2], 1};
    return args->may_round && as_holds_pairs(&query) && as_holds_pairs(&key) && args->depth % 2 == 0 &&
           args->value.dtype == AS_BF16;
}

static layout lay_out(const as_attention_args *args, int64_t threads) {
    layout at = {.paired = is_paired(args)};
    at.depth = args->depth >> at.paired;
    int64_t value_rows = as_round_up(args->value_depth, AS_MR);
    at.peaks = at.depth * AS_NR, at.totals = at.peaks + AS_NR, at.sums = at.totals + AS_NR;
    at.state = at.sums + as_round_up(value_rows, AS_LANES) * AS_NR;

    int64_t panels = as_ceil_div(args->queries, AS_NR);
    int64_t most = as_max(128 / AS_NR, as_min(MOST_QUERIES / AS_NR, TASK_FLOATS / at.state));
    int64_t wanted = threads > 1 ? as_ceil_div(TASKS_PER_THREAD * threads, as_max(1, args->batch * args->heads)) : 1;
    int64_t task_panels = as_max(1, as_ceil_div(panels, as_max(wanted, as_ceil_div(panels, most))));
    at.task_queries = task_panels * AS_NR, at.head_tasks = as_ceil_div(panels, task_panels);

    at.values = at.keys + KEY_BLOCK * as_round_up(at.depth, AS_LANES);
    at.scores = at.values + KEY_BLOCK * value_rows;
    at.mask = at.scores + KEY_BLOCK * AS_NR;
    at.joined = at.mask + KEY_BLOCK * AS_NR;
    at.states = at.joined + (args->rows ? KEY_BLOCK * as_round_up(as_max(args->depth, args->value_depth), 16) : 0);
    at.most_floats = at.states + most * at.state;
    at.floats = at.states + task_panels * at.state;
    return at;
}

static void scale_rows(float *panel, int64_t rows, const as_vec factors[AS_NR_VECTORS]) {
    for (as_vec *row = (as_vec *)panel; rows--; row += AS_NR_VECTORS)
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) row[j] *= factors[j];
}

static void scale_panel(float *panel, int64_t rows, float factor) {
    for (int64_t i = 0; i < rows * AS_NR_VECTORS; i++) ((as_vec *)panel)[i] *= factor;
}

typedef struct {
    int64_t query, queries, key, keys;
} tile;

static void add_mask(float *scores, float *staged, const as_view *mask, tile part) {
    if (mask->row_stride == 0) {
        as_read_mask(staged, mask, 0, part.key, part.keys);
        for (int64_t i = 0; i < part.keys; i++)
            if (staged[i] != 0)
                AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++)
                    ((as_vec *)(scores + i * AS_NR))[j] += staged[i];
        return;
    }
    for (int64_t first = 0; first < part.queries; first += AS_LANES) {
        int64_t count = as_min(AS_LANES, part.queries - first);
        as_vec columns[KEY_BLOCK];
        for (int64_t i = 0; i < count; i++)
            as_read_mask(staged + i * KEY_BLOCK, mask, part.query + first + i, part.key, part.keys);
        as_read_block((float *)columns, AS_LANES, &(as_view){staged, AS_F32, 1, KEY_BLOCK}, part.keys, count);
        for (int64_t i = 0; i < part.keys; i++) *(as_vec *)(scores + i * AS_NR + first) += columns[i];
    }
}

/* Hides each query's future, and the keys that have left its window. */
static void hide_outside_window(const as_attention_args *args, float *scores, tile part) {
    int64_t window = args->window ? args->window : INT32_MAX;
    for (int64_t i = 0; i < part.keys; i++) {
        int64_t first = part.key + i - args->past - part.query; /* the first query of the panel that sees this key */
        if (first <= 0 && first + window >= AS_NR) continue;
        int32_t begin = (int32_t)AS_CLAMP(first, 0, AS_NR), end = (int32_t)AS_CLAMP(first + window, 0, AS_NR);
        for (int j = 0; j < AS_NR; j += AS_LANES) {
            as_vec *score = (as_vec *)(scores + i * AS_NR + j);
            as_ivec query = as_lane_index() + j;
            *score = as_select((query >= begin) & (query < end), *score, as_splat(-AS_INFINITY));
        }
    }
}

/* Two vectors, each rounded to bfloat16, as one of pairs. */
AS_INLINE as_vec pair_up(as_vec first, as_vec second) {
    return (as_vec)(((as_uvec)first + 0x8000) >> 16 | (((as_uvec)second + 0x8000) & 0xffff0000));
}

/* Turns one vector's scores into weights, in place, and returns their sum. */
AS_INLINE as_vec exponentiate(as_vec *scores, int64_t keys, as_vec base, float scale, int paired) {
    enum { STEP = AS_NR_VECTORS };
    as_vec total = {0}, *to = scores;
    for (; keys >= 2; keys -= 2, scores += 2 * STEP, to += paired ? STEP : 2 * STEP) {
        as_vec first = as_exp_bounded((scores[0] - base) * scale);
        as_vec second = as_exp_bounded((scores[STEP] - base) * scale);
        total += first + second;
        if (paired) to[0] = pair_up(first, second);
        else to[0] = first, to[STEP] = second;
    }
    if (!keys) return total;
    as_vec last = as_exp_bounded((scores[0] - base) * scale);
    to[0] = paired ? pair_up(last, (as_vec){0}) : last;
    return total + last;
}

/* Takes the running softmax through a tile of scores. They have yet to be multiplied by `scale`, which is positive, and
   is 1 unless they are paired. `decays` gets what the sums so far must be multiplied by. */
static void weigh(const layout *at, as_vec *scores, int64_t keys, float scale, float *state, as_vec *decays) {
    as_vec peak[AS_NR_VECTORS], *peaks = (as_vec *)(state + at->peaks), *totals = (as_vec *)(state + at->totals);
    AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++) peak[j] = peaks[j];
    for (int64_t i = 0; i < keys; i++)
        AS_UNROLL for (int j = 0; j < AS_NR_VECTORS; j++)
            peak[j] = as_greater(peak[j], scores[i * AS_NR_VECTORS + j]);
    for (int j = 0; j < AS_NR_VECTORS; j++) {
        as_vec base = as_softmax_base(peak[j]);
        as_vec total = AS_PAIRS && at->paired ? exponentiate(scores + j, keys, base, scale, 1)
                                              : exponentiate(scores + j, keys, base, 1, 0);
        decays[j] = as_exp_bounded((peaks[j] - base) * scale);
        totals[j] = totals[j] * decays[j] + total;
        peaks[j] = peak[j];
    }
}

static void attend(const as_attention_args *args, const layout *at, float *own, const as_head *head, float *state,
                   tile part, as_lookahead *ahead) {
    float *scores = own + at->scores, scale = at->paired ? (float)args->scale : 1; /* pairs cannot be scaled ahead */
    as_factors keys = {own + at->keys, state, part.keys, at->depth, at->paired};
    as_multiply(scores, AS_NR, 0, &keys, ahead);
    if (scale != 1 && (head->mask.data || scale <= 0)) scale_panel(scores, part.keys, scale), scale = 1;
    if (head->mask.data) add_mask(scores, own + at->mask, &head->mask, part);
    if (args->causal) hide_outside_window(args, scores, part);
    as_vec decays[AS_NR_VECTORS];
    weigh(at, (as_vec *)scores, part.keys, scale, state, decays);
    if (part.key) scale_rows(state + at->sums, args->value_depth, decays);
    int64_t depth = at->paired ? as_ceil_div(part.keys, 2) : part.keys;
    as_factors values = {own + at->values, scores, args->value_depth, depth, at->paired};
    as_multiply(state + at->sums, AS_NR, part.key > 0, &values, ahead);
}

static void pack_paired_values(float *a_panels, const as_view *values, int64_t keys, int64_t depth) {
    enum { COLS = AS_MR * AS_LANES }; /* whole A panels and whole vectors */
    _Alignas(64) float staged[KEY_BLOCK / 2 * COLS];
    int64_t pairs = as_ceil_div(keys, 2), step = values->row_stride;
    for (int64_t first = 0; first < depth; first += COLS) {
        int64_t cols = as_min(COLS, depth - first);
        for (int64_t key = 0; key < keys; key += 2)
            for (int64_t j = 0, at = key * step + first; j < cols; j += AS_LANES) {
                as_vec even = as_read_part(values->data, at + j, cols - j, AS_BF16), odd = {0};
                if (key + 1 < keys) odd = as_read_part(values->data, at + step + j, cols - j, AS_BF16);
                as_store(staged + key / 2 * COLS + j, pair_up(even, odd));
            }
        as_pack_a(a_panels + first * as_round_up(pairs, AS_LANES), &(as_view){staged, AS_F32, 1, COLS}, cols, pairs);
    }
}

/* A block of keys or values. One that spans several pages is put together in `room`. */
static as_view block_at(const as_attention_args *args, const as_head *head, enum as_half half, int64_t first,
                        int64_t count, char *room) {
    int64_t depth = half == AS_KEYS ? args->depth : args->value_depth, bytes = depth * as_size_of(args->key.dtype);
    for (int64_t done = 0, run; done < count; done += run) {
        run = count - done;
        as_view from = as_run_at(args, head, half, first + done, &run);
        if (run == count) return from;
        for (int64_t i = 0; i < run; i++)
            __builtin_memcpy(room + (done + i) * bytes, as_view_from(from, i, 0).data, (uint64_t)bytes);
    }
    return (as_view){room, args->key.dtype, depth, 1};
}

static void pack_keys(const as_attention_args *args, const layout *at, float *own, const as_head *head, int64_t key,
                      int64_t count) {
    as_view keys = block_at(args, head, AS_KEYS, key, count, (char *)(own + at->joined));
    if (at->paired) keys = as_pairs_of(keys);
    as_pack_a(own + at->keys, &keys, count, at->depth);
    as_view values = block_at(args, head, AS_VALUES, key, count, (char *)(own + at->joined));
    as_view columns = as_transposed(values);
    if (AS_PAIRS && at->paired) pack_paired_values(own + at->values, &values, count, args->value_depth);
    else as_pack_a(own + at->values, &columns, args->value_depth, count);
}

static void start_panel(const as_attention_args *args, const layout *at, float *state, as_view query, int64_t queries) {
    query = as_transposed(at->paired ? as_pairs_of(query) : query);
    as_pack_b(state, &query, at->depth, queries);
    if (!at->paired) scale_panel(state, at->depth, (float)args->scale);
    for (int j = 0; j < AS_NR_VECTORS; j++)
        ((as_vec *)(state + at->peaks))[j] = as_splat(-AS_INFINITY), ((as_vec *)(state + at->totals))[j] = (as_vec){0};
    as_zero_block(state + at->sums, 0, 1, args->value_depth * AS_NR);
}

static void finish_panel(const as_attention_args *args, const layout *at, float *state, as_view out, int64_t queries) {
    as_vec scales[AS_NR_VECTORS];
    for (int j = 0; j < AS_NR_VECTORS; j++) scales[j] = as_softmax_scale(((as_vec *)(state + at->totals))[j]);
    scale_rows(state + at->sums, args->value_depth, scales);
    out = as_transposed(out);
    as_write_block(&out, state + at->sums, AS_NR, args->value_depth, queries);
}

/* For queries that see no key, as a prompt's padding does. They get zeros. */
static void finish_blind_panel(const as_attention_args *args, float *state, as_view out, int64_t queries) {
    as_zero_block(state, 0, 1, args->value_depth);
    as_write_block(&out, state, 0, queries, args->value_depth);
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
    as_prefetch_later(ahead, &query, as_min(at->task_queries, args->queries - next->first), args->depth);
    as_prefetch_run(ahead, args, &next->head, AS_KEYS, 0, as_min(KEY_BLOCK, args->keys));
    as_prefetch_run(ahead, args, &next->head, AS_VALUES, 0, as_min(KEY_BLOCK, args->keys));
}

/* The keys outside this range count for no query of a panel. If it sees none, the range ends at 0. */
static as_range keys_seen(const as_attention_args *args, const as_head *head, int64_t query, int64_t queries) {
    int alike = !head->mask.data || (head->mask.row_stride == 0 && !args->causal); /* then the last query sees most */
    as_range seen = {args->keys, 0};
    for (int64_t i = alike ? queries - 1 : 0; i < queries; i++) {
        int64_t visible = as_visible_keys(args, head, query + i);
        if (visible && seen.begin) seen.begin = as_min(seen.begin, as_hidden_keys(head, query + i, visible));
        seen.end = as_max(seen.end, visible);
    }
    return (as_range){as_max(seen.begin, as_first_key(args, query)), seen.end};
}

static void run_task(const as_attention_args *args, const layout *at, float *own, const task *self,
                     const task *following) {
    const as_head *head = &self->head;
    int64_t first = self->first;
    as_view out_rows = as_view_from(head->out, first, 0);
    int64_t end = as_min(first + at->task_queries, args->queries), panels = as_ceil_div(end - first, AS_NR);
    as_range seen[MOST_QUERIES / AS_NR];
    int64_t first_key = args->keys, keys = 0;
    for (int64_t p = 0; p < panels; p++) {
        int64_t query = first + p * AS_NR, queries = as_min(AS_NR, end - query);
        seen[p] = keys_seen(args, head, query, queries);
        if (!seen[p].end) continue;
        start_panel(args, at, own + at->states + p * at->state, as_view_from(head->query, query, 0), queries);
        first_key = as_min(first_key, seen[p].begin), keys = as_max(keys, seen[p].end);
    }
    first_key = first_key / KEY_BLOCK * KEY_BLOCK;
    for (int64_t key = first_key; key < keys; key += KEY_BLOCK) {
        int64_t count = as_min(KEY_BLOCK, keys - key), next = as_min(KEY_BLOCK, keys - key - count);
        pack_keys(args, at, own, head, key, count);
        as_lookahead ahead;
        as_prefetch_nothing(&ahead);
        as_prefetch_run(&ahead, args, head, AS_KEYS, key + count, next);
        as_prefetch_run(&ahead, args, head, AS_VALUES, key + count, next);
        /* The last block may be short, and has the next task to fetch. So the one before it takes the output. */
        if (next ? key + count + next == keys : key == first_key)
            as_prefetch_output(&ahead, &out_rows, end - first, args->value_depth);
        if (!next && following) fetch_start(args, at, &ahead, following);
        as_set_pace(&ahead, panels * (as_prefetch_calls(count, at->depth) +
                                      as_prefetch_calls(args->value_depth, count >> at->paired)));
        for (int64_t p = 0; p < panels; p++) {
            tile part = {first + p * AS_NR, as_min(AS_NR, end - first - p * AS_NR), key, count};
            if (key < seen[p].end && key + count > seen[p].begin)
                attend(args, at, own, head, own + at->states + p * at->state, part, &ahead);
        }
    }
    for (int64_t p = 0, query = first; p < panels; p++, query += AS_NR) {
        float *state = own + at->states + p * at->state;
        as_view out = as_view_from(head->out, query, 0);
        if (seen[p].end) finish_panel(args, at, state, out, as_min(AS_NR, end - query));
        else finish_blind_panel(args, state, out, as_min(AS_NR, end - query));
    }
}

int64_t as_flash_floats(const as_attention_args *args) { return lay_out(args, 1).most_floats; }

int64_t as_flash_tasks(const as_attention_args *args, int64_t threads) {
    return args->batch * args->heads * lay_out(args, threads).head_tasks;
}

void as_flash_task(const as_attention_args *args, int64_t threads, int64_t index, float *own) {
    layout at = lay_out(args, threads);
    task self = task_at(args, &at, index);
    run_task(args, &at, own, &self, 0);
}

int64_t as_attention_workspace(const void *pointer, int64_t threads) {
    const as_attention_args *args = pointer;
    if (args->queries <= AS_DECODE_QUERIES) return as_decode_bytes(args, threads);
    return 4 * threads * lay_out(args, threads).floats;
}

static void do_task(const as_team *team, const void *args, as_task given) {
    layout at = lay_out(args, team->size);
    task self = task_at(args, &at, given.index), following = task_at(args, &at, as_max(given.next, 0));
    run_task(args, &at, (float *)team->workspace + team->id * at.floats, &self, given.next >= 0 ? &following : 0);
}

void as_attention(const as_team *team, const void *pointer) {
    const as_attention_args *args = pointer;
    int64_t query_bytes = 4 * args->batch * args->heads * args->queries * (args->depth + args->value_depth);
    if (args->queries <= AS_DECODE_QUERIES) as_decode_attention(team, args);
    else as_share(team, do_task, args, as_flash_tasks(args, team->size), as_key_bytes(args) + query_bytes);
}
