/* Choosing the next token. Scores and probabilities are dense floats [rows, size], and scores are changed in place.
   Each function gives the bits that torch gives for transformers' code, on the calling thread. */
#pragma once

#include <stdint.h>

/* The repetition penalty, for the tokens of `ids`, dense [rows, length]. Unless `starts` is null, a row's tokens
   before its start are left out. Returns 0, with nothing changed, for an id outside the row or a lack of memory. */
int64_t as_penalize(float *scores, int64_t rows, int64_t size, const int64_t *ids, int64_t length,
                    const int64_t *starts, float penalty);

void as_divide(float *scores, int64_t rows, int64_t size, float temperature);

/* Sets to `fill` each score that is less than the k-th greatest of its row, where 0 < k <= size.
   Returns 0, with nothing changed, for a NaN or a lack of memory. */
int64_t as_top_k(float *scores, int64_t rows, int64_t size, int64_t k, float fill);

/* Sets to `fill` one row's least scores, whose probabilities add up to `mass` at most, but leaves `kept`, which is not
   0. Returns 0, with nothing changed, if torch's rounding could decide where they end, or as the next does. */
int64_t as_top_p(float *scores, int64_t size, float mass, int64_t kept, float fill);

/* The same, given the row in ascending order and torch's softmax of that. Returns 0, with nothing changed, for a lack
   of memory, or where sort_order.h cannot tell which of several equal scores go. */
int64_t as_sorted_top_p(float *scores, int64_t size, float mass, int64_t kept, float fill, const float *sorted,
                        const float *probabilities);

/* Sets to `fill` each score whose probability is less than `share` of the greatest in its row. */
void as_min_p(float *scores, int64_t rows, int64_t size, const float *probabilities, float share, float fill);

/* The engine of a CPU generator of torch's: a Mersenne Twister, which makes its words anew when `left` falls to 0. */
enum { AS_TWISTER_WORDS = 624 };
typedef struct {
    uint64_t seed;
    int32_t left;
    uint8_t is_seeded;
    uint32_t next, words[AS_TWISTER_WORDS];
} as_twister;

/* The size of a std::mutex, or 0 on a system where as_draw cannot lock one and does nothing. */
int64_t as_mutex_bytes(void);

/* torch.multinomial(probabilities, 1). It moves the engine on as torch would, and holds the generator's mutex
   meanwhile. Returns 0, with nothing drawn, for probabilities that torch refuses. */
int64_t as_draw(const float *probabilities, int64_t rows, int64_t size, as_twister *engine, void *mutex,
                int64_t *tokens);
