/* What flash attention and decode attention share. */
#pragma once

#include "block.h"

#pragma GCC visibility push(hidden)

/* One head of one item of the batch. The mask's rows are queries and its columns are keys. */
typedef struct {
    as_view query, key, value, mask, out;
} as_head;

/* Heads are numbered through the whole batch. */
as_head as_head_at(const as_attention_args *args, int64_t index);

/* How many keys count for this query: those after them have a weight of exactly 0. */
int64_t as_visible_keys(const as_attention_args *args, const as_head *head, int64_t query);

/* What the mask adds to the scores of one query, for `count` keys from `key` on. Writes whole vectors. */
void as_read_mask(float *to, const as_view *mask, int64_t query, int64_t key, int64_t count);

/* For a few queries, as in a language model's decode step. */
int64_t as_decode_attention_bytes(const as_attention_args *args, int64_t threads);
void as_decode_attention(const as_team *team, const as_attention_args *args);

/* What to subtract from scores whose maximum so far is `peak`. While every key is masked, they stay at -infinity. */
AS_INLINE as_vec as_softmax_base(as_vec peak) { return as_select(peak == -AS_INFINITY, (as_vec){0}, peak); }

/* What to multiply by at the end. A query that sees no key gets zeros, as in torch. */
AS_INLINE as_vec as_softmax_scale(as_vec total) { return as_select(total == 0.0f, (as_vec){0}, 1.0f / total); }

#pragma GCC visibility pop
