#include "team/stages.h"

enum { TASKS_PER_THREAD = 8, LINE_FLOATS = 16 };

/* The bound on all the buffers together. */
static int64_t most_floats(int64_t threads) { return as_max(8 << 20, threads * (768 << 10)); }

static int takes_whole_blocks(const as_stages *stages, int64_t threads) {
    if (threads == 1) return 1;
    int plenty = stages->blocks >= TASKS_PER_THREAD * threads || (stages->tasks == 1 && stages->blocks >= threads);
    return plenty && stages->packed_floats * threads <= most_floats(threads);
}

static int64_t buffer_count(const as_stages *stages, int64_t threads) {
    if (takes_whole_blocks(stages, threads)) return threads;
    int64_t wanted = as_ceil_div(TASKS_PER_THREAD * threads, stages->tasks);
    return as_max(1, as_min(as_min(wanted, stages->blocks), most_floats(threads) / as_max(1, stages->packed_floats)));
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

void as_run_stages(const as_team *team, const as_stages *stages) {
    int64_t parts = stages->parts, tasks = stages->tasks;
    if (!stages->blocks || !tasks) return;
    int64_t own_floats = as_round_up(stages->private_floats, LINE_FLOATS);
    int64_t floats = as_round_up(stages->packed_floats, LINE_FLOATS);
    float *own = (float *)team->workspace + team->id * own_floats;
    float *buffers = (float *)team->workspace + team->size * own_floats;

    if (takes_whole_blocks(stages, team->size)) {
        float *packed = buffers + team->id * floats;
        for (int64_t block = team->id; block < stages->blocks; block = as_next_task(team)) {
            for (int64_t part = 0; part < parts; part++) stages->pack(stages, block, part, packed, own);
            for (int64_t task = 0; task < tasks; task++)
                stages->use(stages, block, task, (task + 1) % tasks, packed, own);
        }
        return;
    }
    int64_t most = buffer_count(stages, team->size);
    for (int64_t first = 0; first < stages->blocks; first += most) {
        int64_t count = as_min(most, stages->blocks - first);
        if (first) as_barrier(team);
        for (int64_t i = team->id; i < count * parts; i = as_next_task(team))
            stages->pack(stages, first + i / parts, i % parts, buffers + i / parts * floats, own);
        if (parts) as_barrier(team);
        for (int64_t i = team->id, total = count * tasks; i < total;) {
            int64_t next = as_claim_early(team, i, total);
            int64_t next_task = next >= 0 && next < total ? task_at(stages, next / count, team->size) : -1;
            stages->use(stages, first + i % count, task_at(stages, i / count, team->size), next_task,
                        buffers + i % count * floats, own);
            i = next >= 0 ? next : as_next_task(team);
        }
    }
}
