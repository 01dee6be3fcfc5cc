/* Top-p. transformers sorts the row, takes the softmax, and removes scores while their sum is within a mass. */
#include <stdlib.h>

#include "sampling/rows.h"
#include "sampling/sampling.h"
#include "sampling/sort_order.h"
#include "vec_math.h"

/* `count` scores go: all that are less than `least`, and `ties` of those that equal it. */
typedef struct {
    float least;
    int64_t count, ties;
} boundary;

/* `items` is scratch space for the row. */
static int apply(boundary end, float *scores, int64_t size, float fill, as_ranked *items) {
    if (end.ties) {
        for (int32_t at = 0; at < size; at++) items[at] = (as_ranked){scores[at], {at}};
        if (!as_select_least(items, size, end.count)) return 0;
    }
    cut(scores, scores, size, end.least, fill);
    for (as_ranked *item = items + end.count; end.ties;)
        if ((--item)->value == end.least) scores[item->index] = fill, end.ties--;
    return 1;
}

/* Writes exp(score - top) for whole vectors, but nothing so small that it would be slow. Returns the sum. */
static double weigh(const float *scores, int64_t size, float top, float *weights) {
    typedef double doubles __attribute__((vector_size(8 * AS_LANES)));
    doubles sums = {0};
    for (int64_t at = 0; at < size; at += AS_LANES) {
        as_vec values = as_splat(-AS_INFINITY);
        if (at + AS_LANES <= size) values = as_load(scores + at);
        else __builtin_memcpy(&values, scores + at, (size - at) * sizeof *scores);
        values = as_exp(as_greater(values - top, as_splat(-80.0f)));
        as_store(weights + at, values);
        sums += __builtin_convertvector(values, doubles);
    }
    double total = 0;
    for (int lane = 0; lane < AS_LANES; lane++) total += sums[lane];
    return total;
}

/* Finds the boundary with no sort, or returns 0 if a sum on either side of it is within torch's error of the mass.

   torch adds the weights in ascending order, in floats, in 4 lanes or more. So a weight takes part in a quarter as many
   roundings as there are weights above it, and a probability p has fewer than min(1 / p, size) above it. Its exp and
   ours, the sum of the lanes and the scaling make fewer than 32 roundings more. */
static int find(const float *scores, int64_t size, float mass, as_ranked *items, float *weights, boundary *end) {
    float top;
    if (!__builtin_isfinite(kth_greatest(scores, size, 1, &top))) return 0;
    double total = weigh(scores, size, top, weights), limit = mass * total, sum = total, crowding = 0;
    float floor = top + __builtin_log(limit / size); /* all scores up to it weigh less than the limit */
    float even = total / size;
    as_ranked *low = items, *high = items;
    for (int64_t at = 0; (at = next_above(scores, at, size, floor)) < size; at++) {
        *high++ = (as_ranked){scores[at], {.weight = weights[at]}};
        sum -= weights[at];
        crowding += weights[at] < even ? weights[at] : even;
    }
    double margin = limit * 0x1p-24 * ((crowding + sum) / even / 4 + 32) + total * 1e-9;
    as_ranked *last = high;
    for (int splits = as_most_splits(size); high - low > AS_SHORT_PART; splits--) {
        if (!splits) return 0;
        as_ranked *middle = as_split_part(low, high);
        double with_lesser = sum;
        for (as_ranked *item = low; item < middle; item++) with_lesser += item->weight;
        if (with_lesser <= limit) sum = with_lesser, low = middle;
        else high = middle;
    }
    as_sort_part(low, high);
    while (low < high && sum + low->weight <= limit) sum += low++->weight;
    if (low == high || !(sum < limit - margin && sum + low->weight > limit + margin)) return 0;
    *end = (boundary){low->value, size - (last - low), 0};
    for (as_ranked *item = items; item < low; item++) end->ties += item->value == low->value;
    return 1;
}

static as_ranked *scratch(int64_t size, int64_t floats) {
    return size <= INT32_MAX ? malloc(size * sizeof(as_ranked) + floats * sizeof(float)) : NULL;
}

int64_t as_top_p(float *scores, int64_t size, float mass, int64_t kept, float fill) {
    as_ranked *items = scratch(size, size + AS_LANES);
    boundary end;
    int is_done = items && find(scores, size, mass, items, (float *)(items + size), &end) && size - end.count >= kept &&
                  apply(end, scores, size, fill, items);
    free(items);
    return is_done;
}

int64_t as_sorted_top_p(float *scores, int64_t size, float mass, int64_t kept, float fill, const float *sorted,
                        const float *probabilities) {
    boundary end = {0};
    double sum = 0; /* as in torch's cumsum */
    while (end.count < size - kept && (float)(sum += probabilities[end.count]) <= mass) end.count++;
    if (!end.count) return 1;
    end.least = sorted[end.count];
    while (end.ties < end.count && sorted[end.count - 1 - end.ties] == end.least) end.ties++;
    as_ranked *items = scratch(size, 0);
    int is_done = items && apply(end, scores, size, fill, items);
    free(items);
    return is_done;
}
