/* Reading and writing a table at indices. */
#include <string.h>

#include "loops/loop.h"
#include "team/team.h"

enum { PIECE = 2048, DIRECT = 0, TABLE = 1, INDICES = 2, WORTH_SHARING = 1 << 12 };
enum action { CHECK, READ, WRITE, ADD };

static int64_t narrow_index(const as_operand *index, int64_t offset) {
    switch (index->dtype) {
    case AS_I32: return ((const int32_t *)index->data)[offset];
    case AS_I16: return ((const int16_t *)index->data)[offset];
    case AS_I8: return ((const int8_t *)index->data)[offset];
    default: return ((const uint8_t *)index->data)[offset];
    }
}

static void transfer(const as_patch *to, const as_patch *from, int adding) {
    int64_t count = to->columns, bytes = as_element_bytes(to->dtype);
    if (!adding && to->dtype == from->dtype && (count == 1 || (to->column_stride == 1 && from->column_stride == 1))) {
        as_copy_row(to->data, from->data, count * bytes);
        return;
    }
    union {
        float floats[PIECE];
        double doubles[PIECE];
        uint64_t integers[PIECE];
    } new, old;
    as_stage_in(from, (char *)&new, 0);
    if (adding) {
        as_stage_in(to, (char *)&old, 0);
        for (int64_t j = 0, kind = as_kind_of(to->dtype); j < count; j++)
            if (kind == AS_FLOAT) new.floats[j] += old.floats[j];
            else if (kind == AS_DOUBLE) new.doubles[j] += old.doubles[j];
            else new.integers[j] += old.integers[j];
    }
    as_stage_out(to, (const char *)&new, 0);
}

static as_patch row_of(const as_operand *x, int64_t offset, int64_t count, int64_t last) {
    return (as_patch){x->data + offset * as_element_bytes(x->dtype), x->dtype, 1, count, 0, x->strides[last]};
}

static int64_t elements(const as_index_args *args) {
    int64_t count = 1;
    for (int64_t dim = 0; dim < args->rank; dim++) count *= args->words[dim];
    return count;
}

/* Moves `count` positions by the indices that start at `offset`. Returns whether they were all in bounds. */
static int add_indices(int64_t *positions, int64_t count, const as_operand *index, int64_t offset, int64_t step,
                       const int64_t addressed[2], int wrap) {
    uint64_t size = (uint64_t)addressed[0], stride = (uint64_t)addressed[1], beyond = 0;
    if (index->dtype == AS_I64 && !wrap) {
        for (int64_t j = 0; j < count; j++, offset += step) {
            uint64_t given = ((const uint64_t *)index->data)[offset];
            beyond |= given >= size, positions[j] += (int64_t)(given * stride);
        }
        return !beyond;
    }
    for (int64_t j = 0; j < count; j++, offset += step) {
        int64_t given = index->dtype == AS_I64 ? ((const int64_t *)index->data)[offset] : narrow_index(index, offset);
        uint64_t wrapped = (uint64_t)given + (given < 0 && wrap ? size : 0);
        beyond |= wrapped >= size;
        positions[j] += (int64_t)(wrapped * stride);
    }
    return !beyond;
}

/* `direct` is a row, and each of its elements has a position of its own in `table`. */
static void transfer_each(as_patch direct, as_patch table, const int64_t *positions, enum action action) {
    int64_t count = direct.columns, step = direct.column_stride;
    if (action == READ && direct.dtype == table.dtype && as_element_bytes(table.dtype) == 4) {
        for (int64_t j = 0; j < count; j++) memcpy(direct.data + 4 * j * step, table.data + 4 * positions[j], 4);
        return;
    }
    if (action == READ && direct.dtype == table.dtype && as_element_bytes(table.dtype) == 2) {
        for (int64_t j = 0; j < count; j++) memcpy(direct.data + 2 * j * step, table.data + 2 * positions[j], 2);
        return;
    }
    if (action != READ && direct.dtype == AS_F32 && table.dtype == AS_F32) {
        float *to = (float *)table.data, *from = (float *)direct.data;
        for (int64_t j = 0; j < count; j++) to[positions[j]] = action == ADD ? to[positions[j]] + from[j * step] : from[j * step];
        return;
    }
    if (action == READ && direct.dtype == AS_F32 && table.dtype <= AS_F16) {
        for (int64_t j = 0; j < count; j++)
            ((float *)direct.data)[j * step] = as_get(table.data, positions[j], table.dtype);
        return;
    }
    as_patch one = direct, other = table;
    one.columns = other.columns = 1;
    for (int64_t j = 0; j < count; j++) {
        one.data = direct.data + j * step * as_element_bytes(direct.dtype);
        other.data = table.data + positions[j] * as_element_bytes(table.dtype);
        transfer(action == READ ? &one : &other, action == READ ? &other : &one, action == ADD);
    }
}

/* The longest stretch of positions that follow one another, as all but the edges of a padded row do. */
static as_range longest_stretch(const int64_t *positions, int64_t count) {
    as_range longest = {0, 0};
    for (int64_t begin = 0, end = 1; end <= count; end++) {
        if (end < count && positions[end] == positions[end - 1] + 1) continue;
        if (end - begin > longest.end - longest.begin) longest = (as_range){begin, end};
        begin = end;
    }
    return longest;
}

/* Reads dense rows whose elements have the same positions, and `bytes` each. The stretch is a single copy. */
AS_INLINE void read_rows(as_patch direct, as_patch table, const int64_t *positions, as_range stretch, int64_t bytes) {
    for (int64_t row = 0; row < direct.rows; row++) {
        char *to = direct.data + row * direct.row_stride * bytes, *from = table.data + row * table.row_stride * bytes;
        for (int64_t j = 0; j < stretch.begin; j++) memcpy(to + j * bytes, from + positions[j] * bytes, (size_t)bytes);
        as_copy_row(to + stretch.begin * bytes, from + positions[stretch.begin] * bytes, (stretch.end - stretch.begin) * bytes);
        for (int64_t j = stretch.end; j < direct.columns; j++) memcpy(to + j * bytes, from + positions[j] * bytes, (size_t)bytes);
    }
}

/* As transfer_each, for floats and one row of int64 indices, in one pass. It stops at an index that is negative or too large,
   and returns how many it has done. */
AS_INLINE int64_t transfer_floats(as_patch direct, float *table, const uint64_t *indices, const int64_t addressed[2],
                                  enum action action) {
    float *row = (float *)direct.data;
    int64_t j = 0, size = addressed[0], stride = addressed[1];
    /* Four indices are read before the first store. A CPU that lets no load pass a store to an address that it does not
       know yet would otherwise wait for each index in turn. */
    for (; (action == WRITE || action == ADD) && j + 4 <= direct.columns; j += 4) {
        uint64_t at[4] = {indices[j], indices[j + 1], indices[j + 2], indices[j + 3]}, end = (uint64_t)size;
        if (at[0] >= end || at[1] >= end || at[2] >= end || at[3] >= end) break;
        AS_UNROLL for (int i = 0; i < 4; i++) {
            float *to = table + (int64_t)at[i] * stride;
            *to = action == ADD ? *to + row[j + i] : row[j + i];
        }
    }
    for (; j < direct.columns && indices[j] < (uint64_t)size; j++)
        if (action == READ) row[j] = table[(int64_t)indices[j] * stride];
        else if (action == WRITE) table[(int64_t)indices[j] * stride] = row[j];
        else if (action == ADD) table[(int64_t)indices[j] * stride] += row[j];
    return j;
}

/* Moves the position `at`, and each operand's offset, by `step` along a dimension. */
AS_INLINE void advance(const as_index_args *args, int64_t *at, int64_t *offsets, int64_t dim, int64_t step) {
    for (; dim >= 0; dim--, step = 1) {
        int wraps = at[dim] + step == args->words[dim];
        if (wraps) step = -at[dim];
        at[dim] += step;
        for (int64_t i = 0; i < args->count; i++) offsets[i] += step * as_operand_at(args->words, args->rank, i)->strides[dim];
        if (!wraps) break;
    }
}

/* Acts on a range of the elements, in order. Returns whether their indices were all in bounds. */
static int walk(const as_index_args *args, as_range range, enum action action) {
    const int64_t rank = args->rank, last = rank - 1, *shape = args->words;
    const int64_t *addressed = (const int64_t *)as_operand_at(args->words, rank, args->count);
    const as_operand *operands[args->count];
    int64_t at[AS_MAX_RANK], offsets[args->count], positions[PIECE];
    int64_t read_at[args->count], known = 0; /* where the indices were for the `known` positions */
    for (int64_t dim = last, rest = range.begin; dim >= 0; rest /= shape[dim--]) at[dim] = rest % shape[dim];
    int scattered = 0; /* whether the last dimension is one that the indices span */
    for (int64_t i = 0; i < args->count; i++) {
        operands[i] = as_operand_at(args->words, rank, i), offsets[i] = 0;
        for (int64_t dim = 0; dim < rank; dim++) offsets[i] += at[dim] * operands[i]->strides[dim];
        scattered |= i >= INDICES && operands[i]->strides[last];
    }
    scattered |= action == ADD && !operands[TABLE]->strides[last]; /* each sum must see the one before it */
    int is_plain = args->count == INDICES + 1 && operands[INDICES]->dtype == AS_I64 && operands[INDICES]->strides[last] == 1;
    is_plain = is_plain && operands[DIRECT]->dtype == AS_F32 && operands[DIRECT]->strides[last] == 1;
    is_plain = is_plain && operands[TABLE]->dtype == AS_F32 && operands[TABLE]->strides[last] == 0;
    int64_t bytes = as_element_bytes(operands[TABLE]->dtype);
    int rows_alike = action == READ && scattered && rank > 1 && shape[last] <= PIECE && (bytes == 4 || bytes == 2);
    rows_alike = rows_alike && operands[DIRECT]->dtype == operands[TABLE]->dtype && operands[DIRECT]->strides[last] == 1;
    for (int64_t i = INDICES; i < args->count; i++) rows_alike = rows_alike && !operands[i]->strides[last - 1];

    for (int64_t n = range.begin, run; n < range.end; n += run) {
        run = as_min(as_min(PIECE, shape[last] - at[last]), range.end - n);
        int64_t count = scattered ? run : 1, done = 0;
        if (is_plain && !rows_alike) {
            as_patch row = row_of(operands[DIRECT], offsets[DIRECT], run, last);
            float *table = (float *)operands[TABLE]->data + offsets[TABLE];
            const uint64_t *indices = (const uint64_t *)operands[INDICES]->data + offsets[INDICES];
            done = action == READ    ? transfer_floats(row, table, indices, addressed, READ)
                   : action == WRITE ? transfer_floats(row, table, indices, addressed, WRITE)
                   : action == ADD   ? transfer_floats(row, table, indices, addressed, ADD)
                                     : transfer_floats(row, table, indices, addressed, CHECK);
        }
        if (done) {
            advance(args, at, offsets, last, run = done);
            continue;
        }
        int same = count == known; /* as for every row of an image that is resized */
        for (int64_t i = INDICES; i < args->count; i++) same = same && read_at[i] == offsets[i], read_at[i] = offsets[i];
        for (int64_t j = 0, step = operands[TABLE]->strides[last]; !same && j < count; j++) positions[j] = j * step;
        for (int64_t i = INDICES; !same && i < args->count; i++)
            if (!add_indices(positions, count, operands[i], offsets[i], operands[i]->strides[last],
                             addressed + 2 * (i - INDICES), (int)args->wrap))
                return 0;
        known = count;
        as_patch direct = row_of(operands[DIRECT], offsets[DIRECT], run, last);
        as_patch table = row_of(operands[TABLE], offsets[TABLE] + (scattered ? 0 : positions[0]), run, last);
        if (rows_alike && run == shape[last]) {
            direct.rows = as_min(shape[last - 1] - at[last - 1], (range.end - n) / run);
            direct.row_stride = operands[DIRECT]->strides[last - 1], table.row_stride = operands[TABLE]->strides[last - 1];
            as_range stretch = longest_stretch(positions, run);
            bytes == 4 ? read_rows(direct, table, positions, stretch, 4) : read_rows(direct, table, positions, stretch, 2);
            advance(args, at, offsets, last - 1, direct.rows);
            run *= direct.rows;
            continue;
        }
        if (action != CHECK && scattered) transfer_each(direct, table, positions, action);
        else if (action != CHECK) transfer(action == READ ? &direct : &table, action == READ ? &table : &direct, action == ADD);
        advance(args, at, offsets, last, run);
    }
    return 1;
}

/* One pass over the elements, of which a task takes a multiple of `grain`. */
typedef struct {
    const as_index_args *args;
    int64_t grain;
    enum action action;
} pass;

static void walk_share(const as_team *team, const void *context, as_task task) {
    const pass *self = context;
    if (!walk(self->args, as_split(task, elements(self->args), self->grain), self->action))
        *team->status = AS_OUT_OF_BOUNDS;
}

static void run_pass(const as_team *team, pass self) {
    int64_t count = elements(self.args);
    as_share_evenly(team, walk_share, &self, as_ceil_div(count, self.grain), 8 * count);
}

void as_index_read(const as_team *team, const void *args) { run_pass(team, (pass){args, WORTH_SHARING, READ}); }

/* Threads share only the outermost dimension, and only if the table has it too: with equal indices the last value wins
   and sums keep their order, whatever the number of threads. */
static void change_table(const as_team *team, const as_index_args *args, enum action action) {
    int64_t count = elements(args), slab = count / args->words[0];
    int apart = as_operand_at(args->words, args->rank, TABLE)->strides[0] != 0;
    int64_t grain = apart ? as_round_up(WORTH_SHARING, slab) : count;
    if (args->check_first) run_pass(team, (pass){args, grain, CHECK});
    if (*team->status == AS_OK) run_pass(team, (pass){args, grain, action});
}

void as_index_write(const as_team *team, const void *args) { change_table(team, args, WRITE); }
void as_index_add(const as_team *team, const void *args) { change_table(team, args, ADD); }
