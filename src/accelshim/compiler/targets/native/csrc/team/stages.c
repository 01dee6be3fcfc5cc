#include "team/stages.h"

enum { TASKS_PER_THREAD = 8, BLOCKS_PER_THREAD = 4, LINE_FLOATS = 16 };

/* The bound on all the buffers together. */
static int64_t most_floats(int64_t threads) { return as_max(8 << 20, threads * (1280 << 10)); }

int as_takes_whole_blocks(int64_t blocks, int64_t threads) { return threads == 1 || blocks >= BLOCKS_PER_THREAD * threads; }

static int takes_whole_blocks(const as_stages *stages, int64_t threads) {
    int plenty = as_takes_whole_blocks(stages->blocks, threads) || (stages->tasks == 1 && stages->blocks >= threads);
    return threads == 1 || (plenty && stages->packed_floats * threads <= most_floats(threads));
}

/* If there is room, so many blocks share a phase that each thread gets as many tasks as any other. */
static int64_t buffer_count(const as_stages *stages, int64_t threads) {
    if (takes_whole_blocks(stages, threads)) return threads;
    int64_t wanted = as_ceil_div(TASKS_PER_THREAD * threads, stages->tasks), even = as_even_count(stages->tasks, threads);
    int64_t room = as_max(1, most_floats(threads) / as_max(1, stages->packed_floats));
    if (stages->blocks <= as_min(room, 2 * wanted)) return stages->blocks;
    if (even <= room) wanted = as_min(as_round_up(wanted, even), room / even * even);
    return as_min(as_min(wanted, room), stages->blocks);
}

int64_t as_stages_bytes(const as_stages *stages, int64_t threads) {
    if (!stages->blocks || !stages->tasks) return 0;
    return 4 * (threads * as_round_up(stages->private_floats, LINE_FLOATS) +
                buffer_count(stages, threads) * as_round_up(stages->packed_floats, LINE_FLOATS));
}

/* Tasks that run at the same time are far apart: neighbours would fight over cache lines of the output. */
static int64_t task_at(const as_stages *stages, int64_t turn, int64_t threads) {
    int64_t apart = (stages->tasks - stages->last_tasks) / threads;
    return turn < apart * threads ? turn % threads * apart + turn / threads : turn;
}

/* The blocks from `first` on that a phase works on. */
typedef struct {
    const as_stages *stages;
    int64_t first, count;
} batch;

static float *own_memory(const as_team *team, const as_stages *stages) {
    return (float *)team->workspace + team->id * as_round_up(stages->private_floats, LINE_FLOATS);
}

static float *buffer(const as_team *team, const as_stages *stages, int64_t index) {
    return (float *)team->workspace + team->size * as_round_up(stages->private_floats, LINE_FLOATS) +
           index * as_round_up(stages->packed_floats, LINE_FLOATS);
}

static void do_whole_block(const as_team *team, const void *context, as_task block) {
    const as_stages *stages = context;
    float *own = own_memory(team, stages), *packed = buffer(team, stages, team->id);
    for (int64_t part = 0; part < stages->parts; part++) stages->pack(stages, block.index, part, packed, own);
    for (int64_t task = 0; task < stages->tasks; task++)
        stages->use(stages, block.index, task, (task + 1) % stages->tasks, packed, own);
}

static void do_part(const as_team *team, const void *context, as_task task) {
    const batch *blocks = context;
    const as_stages *stages = blocks->stages;
    int64_t block = task.index / stages->parts;
    stages->pack(stages, blocks->first + block, task.index % stages->parts, buffer(team, stages, block),
                 own_memory(team, stages));
}

static void do_task(const as_team *team, const void *context, as_task task) {
    const batch *blocks = context;
    const as_stages *stages = blocks->stages;
    int64_t block = task.index % blocks->count;
    int64_t next = task.next < 0 ? -1 : task_at(stages, task.next / blocks->count, team->size);
    stages->use(stages, blocks->first + block, task_at(stages, task.index / blocks->count, team->size), next,
                buffer(team, stages, block), own_memory(team, stages));
}

void as_run_stages(const as_team *team, const as_stages *stages) {
    if (!stages->blocks || !stages->tasks) return;
    int64_t whole = takes_whole_blocks(stages, team->size) ? stages->blocks / team->size * team->size : 0;
    as_share(team, do_whole_block, stages, whole, whole * (stages->pack_bytes + stages->use_bytes));
    int64_t most = buffer_count(stages, team->size);
    for (batch blocks = {stages, whole}; blocks.first < stages->blocks; blocks.first += most) {
        blocks.count = as_min(most, stages->blocks - blocks.first);
        as_share(team, do_part, &blocks, blocks.count * stages->parts, blocks.count * stages->pack_bytes);
        as_share(team, do_task, &blocks, blocks.count * stages->tasks, blocks.count * stages->use_bytes);
    }
}
