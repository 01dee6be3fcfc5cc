/* Runs a plan: one team of threads for all of its steps, on scratch memory that the calling thread keeps. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "team/team.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, SPINS = 1 << 9, YIELDS = 1 << 12 };

struct as_sync {
    _Alignas(CACHE_LINE) _Atomic int64_t arrived, tasks_taken;
    _Alignas(CACHE_LINE) _Atomic int64_t round;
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
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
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

static pthread_key_t scratch_key;
static pthread_once_t scratch_once = PTHREAD_ONCE_INIT;
static int have_scratch_key;

static void free_scratch(void *pointer) {
    scratch *memory = pointer;
    if (!memory) return;
    free(memory->words.data), free(memory->arena.data), free(memory->workspace.data), free(memory);
}

static void make_scratch_key(void) { have_scratch_key = pthread_key_create(&scratch_key, free_scratch) == 0; }

static scratch *own_scratch(void) {
    pthread_once(&scratch_once, make_scratch_key);
    if (!have_scratch_key) return NULL;
    scratch *memory = pthread_getspecific(scratch_key);
    if (!memory && (memory = calloc(1, sizeof *memory)) && pthread_setspecific(scratch_key, memory)) {
        free(memory);
        return NULL;
    }
    return memory;
}

void as_release(void) {
    scratch *memory = own_scratch();
    if (!memory) return;
    pthread_setspecific(scratch_key, NULL);
    free_scratch(memory);
}

/* Makes the block at least `bytes` long, without keeping its contents. Returns whether it could. */
static int reserve(block *memory, int64_t bytes) {
    if (bytes < 0) return 0;
    if (memory->data && bytes <= memory->bytes) return 1;
    free(memory->data);
    *memory = (block){0};
    void *data;
    if (posix_memalign(&data, bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, bytes ? (size_t)bytes : 1)) return 0;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(data, (size_t)bytes, MADV_HUGEPAGE); /* only a hint: it may fail */
#endif
    *memory = (block){data, bytes};
    return 1;
}

typedef struct {
    struct as_sync sync;
    _Alignas(CACHE_LINE) int64_t status;
    const as_plan *plan;
    const int64_t *words;
    block *workspace;
    double *seconds;
} job;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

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

/* The workspace is sized here because OpenMP may grant fewer threads than were asked for. */
static void take_part(job *work, int64_t id, int64_t size) {
    as_team team = {.id = id, .size = size, .status = &work->status, .sync = &work->sync};
    int64_t bytes = id == 0 ? workspace_bytes(work, size) : 0;
    if (id == 0 && !reserve(work->workspace, bytes)) work->status = bytes == -AS_UNKNOWN_FORMAT ? -bytes : AS_NO_MEMORY;
    as_barrier(&team);
    team.workspace = work->workspace->data;
    double *seconds = id == 0 ? work->seconds : NULL;
    for (int64_t i = 0; i < work->plan->step_count && work->sync.status_at_barrier == AS_OK; i++) {
        const as_plan_step *step = &work->plan->steps[i];
        double start = seconds ? now() : 0;
        step->run(&team, work->words + step->first_word);
        as_barrier(&team);
        if (seconds) seconds[i] = now() - start;
    }
}

int64_t as_run(const as_plan *plan, void *const *buffers, int64_t threads, double *seconds) {
    scratch *memory = own_scratch();
    int64_t word_bytes = plan->word_count * (int64_t)sizeof(int64_t);
    if (!memory || !reserve(&memory->words, word_bytes) || !reserve(&memory->arena, plan->arena_bytes))
        return AS_NO_MEMORY;
    int64_t *words = (int64_t *)memory->words.data;
    if (word_bytes) memcpy(words, plan->words, (size_t)word_bytes);
    for (int64_t i = 0; i < plan->relocation_count; i++) {
        as_relocation move = plan->relocations[i];
        words[move.word] += (int64_t)(intptr_t)(move.buffer < 0 ? memory->arena.data : buffers[move.buffer]);
    }

    job work = {.plan = plan, .words = words, .workspace = &memory->workspace, .seconds = seconds};
#ifdef _OPENMP
    if (threads > 1) { /* one thread stays out of OpenMP, whose pool does not survive a fork */
#pragma omp parallel num_threads((int)threads)
        take_part(&work, omp_get_thread_num(), omp_get_num_threads());
        return work.status;
    }
#endif
    (void)threads;
    take_part(&work, 0, 1);
    return work.status;
}
