/* Runs a plan: one team of threads for all of its steps, on scratch memory that the calling thread keeps. */
#include "team/platform.h"

#include <stdatomic.h>
#include <string.h>

#include "team/team.h"

enum { SPINS = 1 << 9, YIELDS = 1 << 12 };

struct as_sync {
    _Alignas(AS_CACHE_LINE) _Atomic int64_t arrived, tasks_taken;
    _Alignas(AS_CACHE_LINE) _Atomic int64_t round;
    int64_t status_at_barrier; /* the same for every thread, even once a quick one has failed in the next step */
};

/* Spins while the wait is likely to be short, then lets others have the core: the awaited thread may need it. */
static void wait_a_little(int64_t attempt) {
    if (attempt < SPINS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (attempt < SPINS + YIELDS) {
        as_yield();
    } else {
        as_nap();
    }
}

void as_barrier(const as_team *team) {
    struct as_sync *sync = team->sync;
    int64_t round = atomic_load_explicit(&sync->round, memory_order_relaxed);
    if (atomic_fetch_add_explicit(&sync->arrived, 1, memory_order_acq_rel) == team->size - 1) {
        atomic_store_explicit(&sync->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&sync->tasks_taken, 0, memory_order_relaxed);
        sync->status_at_barrier = *team->status;
        atomic_store_explicit(&sync->round, round + 1, memory_order_release);
        return;
    }
    for (int64_t attempt = 0; atomic_load_explicit(&sync->round, memory_order_acquire) == round; attempt++)
        wait_a_little(attempt);
}

int64_t as_next_task(const as_team *team) {
    return team->size + atomic_fetch_add_explicit(&team->sync->tasks_taken, 1, memory_order_relaxed);
}

typedef struct {
    char *data;
    int64_t bytes;
} block;

typedef struct {
    block words, arena, workspace;
} scratch;

static as_thread_key scratch_key;
static int have_scratch_key;

static void free_scratch(void *pointer) {
    scratch *memory = pointer;
    if (!memory) return;
    as_free(memory->words.data), as_free(memory->arena.data), as_free(memory->workspace.data), free(memory);
}

__attribute__((constructor)) static void make_scratch_key(void) {
    have_scratch_key = as_make_key(&scratch_key, free_scratch);
}

static scratch *own_scratch(void) {
    if (!have_scratch_key) return NULL;
    scratch *memory = as_get_key(scratch_key);
    if (!memory && (memory = calloc(1, sizeof *memory)) && !as_set_key(scratch_key, memory)) {
        free(memory);
        return NULL;
    }
    return memory;
}

void as_release(void) {
    scratch *memory = own_scratch();
    if (!memory) return;
    as_set_key(scratch_key, NULL);
    free_scratch(memory);
}

/* Makes the block at least `bytes` long, without keeping its contents. Returns whether it could. */
static int reserve(block *memory, int64_t bytes) {
    if (bytes < 0) return 0;
    if (memory->data && bytes <= memory->bytes) return 1;
    if (bytes < memory->bytes + memory->bytes / 8) bytes = memory->bytes + memory->bytes / 8; /* as with each token */
    as_free(memory->data);
    *memory = (block){as_allocate(bytes ? (size_t)bytes : 1), bytes};
    if (!memory->data) memory->bytes = 0;
    return memory->data != NULL;
}

typedef struct {
    struct as_sync sync;
    _Alignas(AS_CACHE_LINE) int64_t status;
    const as_plan *plan;
    const int64_t *words;
    block *workspace;
    double *seconds;
} job;

static int64_t workspace_bytes(const job *work, int64_t threads) {
    int64_t most = 0;
    for (int64_t i = 0; i < work->plan->step_count; i++) {
        const as_plan_step *step = &work->plan->steps[i];
        int64_t bytes = step->workspace ? step->workspace(work->words + step->first_word, threads) : 0;
        if (bytes < 0) return bytes;
        if (bytes > most) most = bytes;
    }
    return most;
}

/* The workspace is sized here because the pool may grant fewer threads than were asked for. */
static void take_part(job *work, int64_t id, int64_t size) {
    as_team team = {.id = id, .size = size, .status = &work->status, .sync = &work->sync};
    int64_t bytes = id == 0 ? workspace_bytes(work, size) : 0;
    if (id == 0 && !reserve(work->workspace, bytes)) work->status = bytes == -AS_UNKNOWN_FORMAT ? -bytes : AS_NO_MEMORY;
    as_barrier(&team);
    team.workspace = work->workspace->data;
    double *seconds = id == 0 ? work->seconds : NULL;
    for (int64_t i = 0; i < work->plan->step_count && work->sync.status_at_barrier == AS_OK; i++) {
        const as_plan_step *step = &work->plan->steps[i];
        double start = seconds ? as_seconds() : 0;
        step->run(&team, work->words + step->first_word);
        as_barrier(&team);
        if (seconds) seconds[i] = as_seconds() - start;
    }
}

/* The pool gives each of its threads an equal share of a range, and tells it nothing else. With a range this long,
   rounding cannot hide the thread's number or the team's size. */
#define RANGE ((int64_t)1 << 40)

static void take_share(int64_t begin, int64_t end, void *work) {
    int64_t share = end - begin;
    take_part(work, (begin + share / 2) / share, (RANGE + share / 2) / share);
}

static as_parallel_for *pool;

void as_use_pool(as_parallel_for *parallel_for) { pool = parallel_for; }

int64_t as_run(const as_plan *plan, void *const *buffers, int64_t arena_bytes, int64_t threads, double *seconds) {
    scratch *memory = own_scratch();
    int64_t word_bytes = plan->word_count * (int64_t)sizeof(int64_t);
    if (!memory || !reserve(&memory->words, word_bytes) || !reserve(&memory->arena, arena_bytes))
        return AS_NO_MEMORY;
    int64_t *words = (int64_t *)memory->words.data;
    if (word_bytes) memcpy(words, plan->words, (size_t)word_bytes);
    for (int64_t i = 0; i < plan->relocation_count; i++) {
        as_relocation move = plan->relocations[i];
        words[move.word] += (int64_t)(intptr_t)(move.buffer < 0 ? memory->arena.data : buffers[move.buffer]);
    }

    job work = {.plan = plan, .words = words, .workspace = &memory->workspace, .seconds = seconds};
    if (pool && threads > 1) /* one thread stays out of the pool, which does not survive a fork */
        pool(0, RANGE, (RANGE + threads - 1) / threads, take_share, &work);
    else
        take_part(&work, 0, 1);
    return work.status;
}
