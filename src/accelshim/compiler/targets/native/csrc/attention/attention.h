/* What flash attention and decode attention share. */
#pragma once

#include "matmul/microkernel.h"
#include "prefetch.h"
#include "team/team.h"

#pragma GCC visibility push(hidden)

/* One head of one item of the batch. The mask's rows are queries and its columns are keys. */
typedef struct {
    as_view query, key, value, mask, out, new_key, new_value;
} as_head;

enum as_half { AS_KEYS, AS_VALUES };

/* Heads are numbered through the whole batch. */
as_head as_head_at(const as_attention_args *args, int64_t index);

/* A head's keys or values from number `first` on. Shortens *count to as many as lie evenly spaced in memory. */
as_view as_run_at(const as_attention_args *args, const as_head *head, enum as_half half, int64_t first, int64_t *count);

/* Queues the first such run of these `count`. */
void as_prefetch_run(as_lookahead *ahead, const as_attention_args *args, const as_head *head, enum as_half half,
                     int64_t first, int64_t count);

/* The first key in this query's window. */
AS_INLINE int64_t as_first_key(const as_attention_args *args, int64_t query) {
    return args->window ? as_max(0, args->past + query + 1 - args->window) : 0;
}

/* How many keys count for this query: those after them have a weight of exactly 0. */
int64_t as_visible_keys(const as_attention_args *args, const as_head *head, int64_t query);

/* How many keys at the start the mask gives a weight of exactly 0, for a query with this many visible keys. */
int64_t as_hidden_keys(const as_head *head, int64_t query, int64_t visible);

/* What the mask adds to the scores of one query, for `count` keys from `key` on. Writes whole vectors. */
void as_read_mask(float *to, const as_view *mask, int64_t query, int64_t key, int64_t count);

/* The bytes of all the keys and values. */
AS_INLINE int64_t as_key_bytes(const as_attention_args *args) {
    return args->batch * args->kv_heads * args->keys * (args->depth + args->value_depth) * as_size_of(args->key.dtype);
}

/* Decode attention is for up to this many queries, as in a language model's step. Flash attention is for more. */
enum { AS_DECODE_QUERIES = AS_NR / 8 };

/* A thread's workspace, in floats. That for flash attention suffices for any fewer queries too. */
int64_t as_decode_floats(const as_attention_args *args), as_flash_floats(const as_attention_args *args);

int64_t as_decode_bytes(const as_attention_args *args, int64_t threads);
void as_decode_attention(const as_team *team, const as_attention_args *args);

/* Its rows are the queries of every head, a head after another. This does those in `share`. */
void as_decode_rows(const as_attention_args *args, as_range share, float *own);

/* Flash attention in parts, for a team of this size. */
int64_t as_flash_tasks(const as_attention_args *args, int64_t threads);
void as_flash_task(const as_attention_args *args, int64_t threads, int64_t index, float *own);

/* What to subtract from scores whose maximum so far is `peak`. While every key is masked, they stay at -infinity. */
AS_INLINE as_vec as_softmax_base(as_vec peak) { return as_select(peak == -AS_INFINITY, (as_vec){0}, peak); }

/* What to multiply by at the end. A query that sees no key gets zeros, as in torch. */
AS_INLINE as_vec as_softmax_scale(as_vec total) { return as_select(total == 0.0f, (as_vec){0}, 1.0f / total); }

#pragma GCC visibility pop
