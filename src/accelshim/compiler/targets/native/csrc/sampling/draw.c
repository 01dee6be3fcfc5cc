/* torch.multinomial for one sample, with noise made only for the tokens that can win. */
#include "sampling/rows.h"
#include "sampling/sampling.h"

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

/* Whether torch takes it: no value is negative, infinite or NaN, and not all are 0. */
static int is_distribution(const float *probabilities, int64_t size) {
    as_ivec are_good = ~(as_ivec){0};
    int is_good = 1;
    int64_t at = 0;
    for (; at + AS_LANES <= size; at += AS_LANES)
        are_good &= (as_load(probabilities + at) >= 0) & (as_load(probabilities + at) < AS_INFINITY);
    for (; at < size; at++) is_good &= probabilities[at] >= 0 && probabilities[at] < AS_INFINITY;
    for (int lane = 0; lane < AS_LANES; lane++) is_good &= are_good[lane];
    return is_good && next_above(probabilities, 0, size, 0) < size;
}

int64_t as_mutex_bytes(void) { return sizeof(pthread_mutex_t); }

int64_t as_draw(const float *probabilities, int64_t rows, int64_t size, as_twister *engine, void *mutex,
                int64_t *tokens) {
    for (int64_t row = 0; row < rows; row++)
        if (!is_distribution(probabilities + row * size, size)) return 0;
    if (pthread_mutex_lock(mutex)) return 0;
    for (int64_t row = 0; row < rows; row++) tokens[row] = draw_row(probabilities + row * size, size, engine);
    pthread_mutex_unlock(mutex);
    return 1;
}
#endif
