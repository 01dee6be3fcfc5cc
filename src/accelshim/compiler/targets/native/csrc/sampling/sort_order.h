/* Which of several equal values torch.sort puts first. It is not stable: on the CPU it is libstdc++'s std::sort, a
   quicksort that ends with an insertion sort. We make the same swaps, but only in the parts that hold one place. */
#pragma once

#include "vec.h"

typedef struct {
    float value; /* never NaN */
    union {
        int32_t index;
        float weight;
    };
} as_ranked;

enum { AS_SHORT_PART = 16, AS_SCAN = 64 };

AS_INLINE void as_swap(as_ranked *a, as_ranked *b) {
    as_ranked kept = *a;
    *a = *b, *b = kept;
}

AS_INLINE as_ranked *as_median(as_ranked *a, as_ranked *b, as_ranked *c) {
    if (a->value < b->value) return b->value < c->value ? b : a->value < c->value ? c : a;
    return a->value < c->value ? a : b->value < c->value ? c : b;
}

/* Hoare's partition of [low, high): the n-th value from the left that is not less than the pivot changes places with
   the n-th from the right that is not greater, until they meet. Returns where the right part begins. */
AS_INLINE as_ranked *as_partition(as_ranked *low, as_ranked *high, float pivot) {
    /* While the ends are far apart, such values are listed AS_SCAN at a time, with no branch to mispredict. */
    as_ranked *lefts[AS_SCAN], *rights[AS_SCAN];
    int64_t left = 0, left_end = 0, right = 0, right_end = 0;
    while (high - low >= 2 * AS_SCAN) {
        if (left == left_end) {
            left = left_end = 0;
            AS_UNROLL for (int i = 0; i < AS_SCAN; i++, low++) lefts[left_end] = low, left_end += low->value >= pivot;
        }
        if (right == right_end) {
            right = right_end = 0;
            AS_UNROLL for (int i = 0; i < AS_SCAN; i++) rights[right_end] = --high, right_end += high->value <= pivot;
        }
        for (int64_t pairs = as_min(left_end - left, right_end - right); pairs; pairs--)
            as_swap(lefts[left++], rights[right++]);
    }
    if (left < left_end) low = lefts[left];
    if (right < right_end) high = rights[right] + 1;
    for (;; as_swap(low++, high)) {
        while (low->value < pivot) low++;
        do high--;
        while (pivot < high->value);
        if (low >= high) return low;
    }
}

/* One step of the quicksort, for more than AS_SHORT_PART items. Returns where the greater part begins. */
AS_OUTLINE as_ranked *as_split_part(as_ranked *low, as_ranked *high) {
    as_swap(low, as_median(low + 1, low + (high - low) / 2, high - 1));
    return as_partition(low + 1, high, low->value);
}

AS_INLINE void as_sort_part(as_ranked *low, as_ranked *high) {
    for (as_ranked *next = low; next < high; next++)
        for (as_ranked *at = next; at > low && at->value < at[-1].value; at--) as_swap(at, at - 1);
}

/* After this many steps in a row, the sort turns to a heap. */
AS_INLINE int as_most_splits(int64_t size) { return 2 * (63 - __builtin_clzll(size)); }

/* Moves to the front the `count` items that the sort puts there, where 0 < count < size. Returns 0 if it
   would turn to a heap. */
AS_INLINE int as_select_least(as_ranked *items, int64_t size, int64_t count) {
    as_ranked *low = items, *high = items + size, *place = items + count;
    for (int splits = as_most_splits(size); high - low > AS_SHORT_PART; splits--) {
        if (!splits) return 0;
        as_ranked *middle = as_split_part(low, high);
        if (middle <= place) low = middle;
        else high = middle;
    }
    as_sort_part(low, high);
    return 1;
}
