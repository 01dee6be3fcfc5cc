/* Paged attention. Each request is attended to by itself, with the kernel that suits its own number of queries, so its
   result does not depend on who shares its batch, nor on where its pages lie. */
#include "attention/attention.h"

static int is_in_bounds(const as_paged_attention_args *args) {
    const int64_t *queries = args->query_starts, *keys = args->key_starts, count = args->requests;
    int valid = count >= 0 && !queries[0] && !keys[0];
    valid = valid && queries[count] == args->all.queries && keys[count] == args->all.keys;
    for (int64_t i = 0; valid && i < count; i++)
        valid = queries[i] <= queries[i + 1] && queries[i + 1] <= queries[count] && keys[i] <= keys[i + 1] &&
                keys[i + 1] <= keys[count] && queries[i + 1] - queries[i] <= keys[i + 1] - keys[i];
    for (int64_t j = 0; j < args->all.keys; j++)
        valid &= (args->all.rows[j] >= -args->all.queries) & (args->all.rows[j] < args->page_rows);
    return valid;
}

static as_attention_args request_at(const as_paged_attention_args *args, int64_t index) {
    as_attention_args one = args->all;
    int64_t query = args->query_starts[index], key = args->key_starts[index];
    one.queries = args->query_starts[index + 1] - query, one.keys = args->key_starts[index + 1] - key;
    one.causal = 1, one.past = one.keys - one.queries, one.rows += key;
    one.query.data = as_offset(one.query.data, query * one.query.strides[2], one.query.dtype);
    one.out.data = as_offset(one.out.data, query * one.out.strides[2], one.out.dtype);
    return one;
}

/* A few queries go by key head, or if that would leave threads idle, by head. */
static int64_t tasks_of(const as_paged_attention_args *args, const as_attention_args *one, int64_t threads) {
    if (one->queries > AS_DECODE_QUERIES) return as_flash_tasks(one, threads);
    return !one->queries ? 0 : args->requests * one->kv_heads >= 2 * threads ? one->kv_heads : as_min(one->heads, threads);
}

static int64_t own_floats(const as_paged_attention_args *args) {
    return as_max(as_decode_floats(&args->all), args->all.queries > AS_DECODE_QUERIES ? as_flash_floats(&args->all) : 0);
}

/* The tasks are numbered through all the requests. The workspace starts with the first number of each, and the total. */
static int64_t list_bytes(const as_paged_attention_args *args) {
    return as_round_up(8 * (as_max(args->requests, 0) + 1), AS_LINE);
}

int64_t as_paged_attention_workspace(const void *args, int64_t threads) {
    return list_bytes(args) + 4 * threads * own_floats(args);
}

static void do_task(const as_team *team, const void *args, as_task task) {
    const int64_t *firsts = (const int64_t *)team->workspace;
    int64_t index = 0;
    while (firsts[index + 1] <= task.index) index++;
    as_attention_args one = request_at(args, index);
    as_task part = {task.index - firsts[index], firsts[index + 1] - firsts[index], -1};
    float *own = (float *)(team->workspace + list_bytes(args)) + team->id * own_floats(args);
    if (one.queries > AS_DECODE_QUERIES) as_flash_task(&one, team->size, part.index, own);
    else as_decode_rows(&one, as_split(part, one.heads * one.queries, 1), own);
}

void as_paged_attention(const as_team *team, const void *pointer) {
    const as_paged_attention_args *args = pointer;
    if (!is_in_bounds(args)) {
        *team->status = AS_OUT_OF_BOUNDS;
        return;
    }
    int64_t *firsts = (int64_t *)team->workspace;
    firsts[0] = 0;
    for (int64_t index = 0; index < args->requests; index++) {
        as_attention_args one = request_at(args, index);
        firsts[index + 1] = firsts[index] + tasks_of(args, &one, team->size);
    }
    as_share(team, do_task, args, firsts[args->requests], as_key_bytes(&args->all));
}
