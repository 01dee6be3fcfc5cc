#include "sampling.h"

#include <stdlib.h>
#include <string.h>

#include "sort_order.h"
#include "vec.h"

enum { RUN = 4 * AS_LANES }; /* how many floats are passed over at a time, where none is of interest */

/* Whether none of a run is NaN or greater than `limit`. */
AS_INLINE int run_is_within(const float *run, float limit) {
    as_ivec within = as_load(run) <= limit;
    for (int at = AS_LANES; at < RUN; at += AS_LANES) within &= as_load(run + at) <= limit;
    union { as_ivec lanes; uint64_t pairs[AS_LANES / 2]; } bits = {within};
    uint64_t all = UINT64_MAX;
    AS_UNROLL for (int i = 0; i < AS_LANES / 2; i++) all &= bits.pairs[i];
    return all == UINT64_MAX;
}

/* The first index from `at` on whose value is NaN or greater than `limit`, or else `end`. */
AS_INLINE int64_t next_above(const float *values, int64_t at, int64_t end, float limit) {
    if (at < end && !(values[at] <= limit)) return at;
    while (at + RUN <= end && run_is_within(values + at, limit)) at += RUN;
    while (at < end && values[at] <= limit) at++;
    return at;
}

/* Sets to `fill` each score whose key is less than `least`. */
static void cut(float *scores, const float *keys, int64_t size, float least, float fill) {
    int64_t at = 0;
    for (; at + AS_LANES <= size; at += AS_LANES)
        as_store(scores + at, as_select(as_load(keys + at) < least, as_splat(fill), as_load(scores + at)));
    for (; at < size; at++)
        if (keys[at] < least) scores[at] = fill;
}

int64_t as_penalize(float *scores, int64_t rows, int64_t size, const int64_t *ids, int64_t length,
                    const int64_t *starts, float penalty) {
    for (int64_t i = 0; i < rows * length; i++)
        if (ids[i] < 0 || ids[i] >= size) return 0;
    float *before = malloc((length + 1) * sizeof *before); /* a token that comes twice is penalized once */
    if (!before) return 0;
    for (int64_t row = 0; row < rows; row++, scores += size, ids += length) {
        int64_t start = starts ? as_max(starts[row], 0) : 0;
        for (int64_t i = start; i < length; i++) before[i] = scores[ids[i]];
        for (int64_t i = start; i < length; i++)
            scores[ids[i]] = before[i] < 0 ? before[i] * penalty : before[i] / penalty;
    }
    free(before);
    return 1;
}

void as_divide(float *scores, int64_t rows, int64_t size, float temperature) {
    int64_t at = 0;
    for (; at + AS_LANES <= rows * size; at += AS_LANES) as_store(scores + at, as_load(scores + at) / temperature);
    for (; at < rows * size; at++) scores[at] /= temperature;
}

/* Puts `value` in place of the least of a heap of k. */
static void replace_least(float *heap, int64_t k, float value) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < k; at = child) {
        child += child + 1 < k && heap[child + 1] < heap[child];
        if (value <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

/* NaN if the row has one. */
static float kth_greatest(const float *scores, int64_t size, int64_t k, float *heap) {
    for (int64_t i = 0; i < k; i++) heap[i] = -AS_INFINITY;
    for (int64_t at = 0; (at = next_above(scores, at, size, heap[0])) < size; at++) {
        if (scores[at] != scores[at]) return scores[at];
        replace_least(heap, k, scores[at]);
    }
    return heap[0];
}

int64_t as_top_k(float *scores, int64_t rows, int64_t size, int64_t k, float fill) {
    float *least = malloc((rows + k) * sizeof *least);
    int is_good = least != NULL;
    for (int64_t row = 0; row < rows && is_good; row++) {
        least[row] = kth_greatest(scores + row * size, size, k, least + rows);
        is_good = least[row] == least[row];
    }
    for (int64_t row = 0; row < rows && is_good; row++, scores += size) cut(scores, scores, size, least[row], fill);
    free(least);
    return is_good;
}

/* How many of the first `most` probabilities add up to `mass` at most. torch's cumsum adds in doubles. */
static int64_t count_within(const float *probabilities, int64_t most, float mass) {
    int64_t count = next_above(probabilities, 0, most, 0);
    for (double sum = 0; count < most && (float)(sum += probabilities[count]) <= mass;) count++;
    return count;
}

/* Sets to `fill` the `count` scores that torch sorts first, the greatest of which equals the next. */
static int cut_through_ties(float *scores, int64_t size, int64_t count, float tied, int64_t ties, float fill) {
    as_ranked *items = size <= INT32_MAX ? malloc(size * sizeof *items) : NULL;
    if (!items) return 0;
    for (int32_t at = 0; at < size; at++) items[at] = (as_ranked){scores[at], at};
    int is_known = as_select_least(items, size, count);
    cut(scores, scores, size, tied, fill);
    for (as_ranked *item = items + count; is_known && ties;)
        if ((--item)->value == tied) scores[item->index] = fill, ties--;
    free(items);
    return is_known;
}

int64_t as_top_p(float *scores, int64_t rows, int64_t size, float *sorted, const float *probabilities, float mass,
                 int64_t kept, float fill) {
    for (int64_t start = 0; start < rows * size; start += size) {
        float *row = sorted + start; /* which holds the row's result, once it has been read */
        int64_t count = count_within(probabilities + start, size - kept, mass), ties = 0;
        float least = count ? row[count] : -AS_INFINITY;
        while (ties < count && row[count - 1 - ties] == least) ties++;
        memcpy(row, scores + start, size * sizeof *row);
        if (!ties) cut(row, row, size, least, fill);
        else if (!cut_through_ties(row, size, count, least, ties, fill)) return 0;
    }
    memcpy(scores, sorted, rows * size * sizeof *scores);
    return 1;
}

void as_min_p(float *scores, int64_t rows, int64_t size, const float *probabilities, float share, float fill) {
    for (int64_t row = 0; row < rows; row++, scores += size, probabilities += size) {
        float greatest;
        cut(scores, probabilities, size, share * kth_greatest(probabilities, size, 1, &greatest), fill);
    }
}

#ifdef _WIN32
int64_t as_mutex_bytes(void) { return 0; }

int64_t as_draw(const float *probabilities, int64_t rows, int64_t size, as_twister *engine, void *mutex,
                int64_t *tokens) {
    return 0;
}
#else
#include <pthread.h>

enum { WORDS = AS_TWISTER_WORDS, AHEAD = 397 };
typedef as_uvec loose_words __attribute__((aligned(1), may_alias));

/* A new word, from the old one, the next, and the one AHEAD of it. It serves vectors too. */
#define TWISTED(word, next, ahead) \
    ((ahead) ^ (((word) & 0x80000000u) | ((next) & 0x7fffffffu)) >> 1 ^ (-((next) & 1) & 0x9908b0dfu))

AS_INLINE void twist_range(uint32_t *words, int at, int end, int ahead) {
    for (; at + AS_LANES <= end; at += AS_LANES) {
        as_uvec word = *(loose_words *)(words + at), next = *(loose_words *)(words + at + 1);
        *(loose_words *)(words + at) = TWISTED(word, next, *(loose_words *)(words + at + ahead));
    }
    for (; at < end; at++) words[at] = TWISTED(words[at], words[at + 1], words[at + ahead]);
}

static void twist(uint32_t *words) {
    twist_range(words, 0, WORDS - AHEAD, AHEAD);
    twist_range(words, WORDS - AHEAD, WORDS - 1, AHEAD - WORDS);
    words[WORDS - 1] = TWISTED(words[WORDS - 1], words[0], words[AHEAD - 1]);
}

/* Takes `count` words, which is not 0, and gives the last as it is stored. */
AS_INLINE uint32_t take(as_twister *engine, int64_t count) {
    while (count >= engine->left) {
        count -= engine->left;
        twist(engine->words);
        engine->left = WORDS, engine->next = 1;
    }
    engine->left -= count, engine->next += count;
    return engine->words[engine->next - 1];
}

AS_INLINE uint32_t temper(uint32_t word) {
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680u;
    word ^= word << 15 & 0xefc60000u;
    return word ^ word >> 18;
}

/* torch gives each token two words, makes exponential noise of their low 53 bits, and takes the first token whose
   probability over its noise is greatest. Here a token with no probability is passed over. Once in 2^53 its noise is
   0 too, and then torch would take it. */
static int64_t draw_row(const float *probabilities, int64_t size, as_twister *engine) {
    int64_t chosen = 0, done = 0;
    float best = 0;
    for (int64_t at; (at = next_above(probabilities, done, size, 0)) < size; done = at + 1) {
        int64_t high = temper(take(engine, 2 * (at - done) + 1)) & 0x1fffff;
        uint32_t low = take(engine, 1);
        /* The noise is at least the uniform number. So most tokens lose, by far more than any rounding, with no log. */
        if (probabilities[at] * 0x1.01p21f < best * high) continue;
        double uniform = (high << 32 | temper(low)) * 0x1p-53;
        float ratio = probabilities[at] / (float)-__builtin_log1p(-uniform);
        if (ratio > best) best = ratio, chosen = at;
    }
    if (done < size) take(engine, 2 * (size - done));
    return chosen;
}

int64_t as_mutex_bytes(void) { return sizeof(pthread_mutex_t); }

int64_t as_draw(const float *probabilities, int64_t rows, int64_t size, as_twister *engine, void *mutex,
                int64_t *tokens) {
    for (int64_t row = 0; row < rows; row++)
        if (probabilities[row * size] != probabilities[row * size]) return 0;
    if (pthread_mutex_lock(mutex)) return 0;
    for (int64_t row = 0; row < rows; row++) tokens[row] = draw_row(probabilities + row * size, size, engine);
    pthread_mutex_unlock(mutex);
    return 1;
}
#endif
