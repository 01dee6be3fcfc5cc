/* Sorting and top-k along rows, as a mixture of experts routes its tokens. */
#include <string.h>

#include "loops/loop.h"
#include "team/team.h"

typedef struct {
    uint64_t key;
    int64_t index;
} entry;

/* An unsigned number that sorts as element i does: both zeros are equal, and NaN is the greatest. */
static uint64_t key_of(const as_argsort_args *args, int64_t i) {
    const uint64_t sign = 1ull << 63;
    if (args->kind == AS_INTEGER) return (uint64_t)((const int64_t *)args->x)[i] ^ sign;
    union {
        double value;
        uint64_t bits;
    } x = {args->kind == AS_FLOAT ? ((const float *)args->x)[i] : ((const double *)args->x)[i]};
    return x.value != x.value ? ~0ull : x.value < 0 ? ~x.bits : x.bits | sign;
}

static void swap(entry *a, entry *b) {
    entry kept = *a;
    *a = *b, *b = kept;
}

/* Stable. `spare` has room for half the entries. */
static void sort(entry *x, int64_t count, entry *spare) {
    if (count <= 16) {
        for (int64_t i = 1; i < count; i++)
            for (int64_t j = i; j > 0 && x[j].key < x[j - 1].key; j--) swap(x + j, x + j - 1);
        return;
    }
    int64_t half = count / 2;
    sort(x, half, spare), sort(x + half, count - half, spare);
    memcpy(spare, x, (size_t)half * sizeof(entry));
    for (int64_t left = 0, right = half, to = 0; left < half; to++)
        x[to] = right < count && x[right].key < spare[left].key ? x[right++] : spare[left++];
}

static entry *median(entry *a, entry *b, entry *c) {
    if (a->key < b->key) return b->key < c->key ? b : a->key < c->key ? c : a;
    return a->key < c->key ? a : b->key < c->key ? c : b;
}

/* Quickselect: `wanted` gets the entry that belongs there, and none before it is greater. Routers often tie in half
   precision, so the pivots are those of torch's top-k on Linux, which then picks the same ones among equals. */
static void select_entry(entry *begin, entry *end, const entry *wanted) {
    while (end - begin > 3) {
        swap(begin, median(begin + 1, begin + (end - begin) / 2, end - 1));
        entry *low = begin, *high = end;
        for (;;) {
            do low++; while (low->key < begin->key);
            do high--; while (begin->key < high->key);
            if (low >= high) break;
            swap(low, high);
        }
        if (low <= wanted) begin = low;
        else end = low;
    }
    sort(begin, end - begin, 0);
}

static int64_t own_entries(const as_argsort_args *args) { return as_round_up(args->length + args->length / 2, 4); }

int64_t as_argsort_workspace(const void *args, int64_t threads) {
    return threads * own_entries(args) * (int64_t)sizeof(entry);
}

static void sort_rows(const as_team *team, const void *pointer, as_task task) {
    const as_argsort_args *args = pointer;
    entry *x = (entry *)team->workspace + team->id * own_entries(args);
    uint64_t flip = args->descending ? ~0ull : 0;
    as_range rows = as_split(task, args->rows, 1);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        for (int64_t i = 0; i < args->length; i++) x[i] = (entry){key_of(args, row * args->length + i) ^ flip, i};
        if (args->count < args->length) select_entry(x, x + args->length, x + args->count - 1);
        sort(x, args->count, x + args->length);
        for (int64_t i = 0; i < args->count; i++) args->out[row * args->count + i] = x[i].index;
    }
}

void as_argsort(const as_team *team, const void *pointer) {
    const as_argsort_args *args = pointer;
    as_share_evenly(team, sort_rows, args, args->rows, args->rows * args->length * (int64_t)sizeof(entry));
}
