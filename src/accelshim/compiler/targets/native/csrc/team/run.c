/* Runs a plan: one team of threads for all of its steps, on scratch memory that the calling thread keeps. */
#include "team/board.h"

#include <string.h>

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

enum { NO_STEP = -1, ENDED = -2 };

typedef struct {
    struct as_board boards[2];                       /* the second is for a step that runs beside another */
    _Alignas(AS_CACHE_LINE) _Atomic int64_t offered; /* a step that any thread may lead, or NO_STEP, or ENDED */
    _Atomic int64_t pair_left;                       /* of two steps that run side by side, those that have not ended */
    _Alignas(AS_CACHE_LINE) int64_t status;
    const as_plan *plan;
    const int64_t *words;
    char *workspace;
    int64_t threads, takes_pairs;
    double *seconds;
} job;

static int64_t step_bytes(const job *work, int64_t index) {
    const as_plan_step *step = &work->plan->steps[index];
    return step->workspace ? step->workspace(work->words + step->first_word, work->threads) : 0;
}

static int is_second(const job *work, int64_t index) {
    return work->takes_pairs && index < work->plan->step_count && work->plan->steps[index].beside;
}

/* The second step of a pair has its workspace behind the first one's. */
static int64_t workspace_start(const job *work, int64_t index) {
    return is_second(work, index) ? as_round_up(step_bytes(work, index - 1), AS_CACHE_LINE) : 0;
}

static int64_t workspace_bytes(const job *work) {
    int64_t most = 0;
    for (int64_t i = 0; i < work->plan->step_count; i++) {
        int64_t bytes = step_bytes(work, i);
        if (bytes < 0) return bytes;
        most = as_max(most, workspace_start(work, i) + bytes);
    }
    return most;
}

static void run_step(job *work, int64_t index, int64_t id) {
    const as_plan_step *step = &work->plan->steps[index];
    struct as_board *board = &work->boards[is_second(work, index)];
    as_team team = {id, work->threads, &work->status, work->workspace + workspace_start(work, index), board};
    double start = work->seconds ? as_seconds() : 0;
    if (board->log) as_log_entry(board, step->beside ? AS_STEP_BESIDE : AS_STEP, 0);
    step->run(&team, work->words + step->first_word);
    if (work->seconds) work->seconds[index] = as_seconds() - start;
}

/* Leads the steps from this one on. The second step of a pair is offered to the others, and whoever ends its step of
   the two last goes on. */
static void lead(job *work, int64_t index, int64_t id) {
    for (; index < work->plan->step_count && (is_second(work, index) || work->status == AS_OK); index++) {
        int is_first = is_second(work, index + 1);
        if (is_first) work->pair_left = 2, work->offered = index + 1;
        run_step(work, index, id);
        if ((is_first || is_second(work, index)) && --work->pair_left) return;
        index += is_first;
    }
    work->offered = ENDED;
}

static void take_part(job *work, int64_t id) {
    as_team self = {.id = id, .size = work->threads, .status = &work->status};
    if (id == 0) lead(work, 0, id);
    as_wait wait = {0};
    for (int64_t offered; (offered = work->offered) != ENDED;) {
        int has_worked = as_help(&work->boards[0], self) || as_help(&work->boards[1], self);
        if (!has_worked && offered != NO_STEP && atomic_compare_exchange_strong(&work->offered, &offered, NO_STEP))
            lead(work, offered, id), has_worked = 1;
        if (has_worked) wait = (as_wait){0};
        else as_wait_a_little(&wait);
    }
}

/* The pool gives each of its threads an equal share of a range, and tells it nothing else. With a range this long,
   rounding cannot hide the thread's number. It may grant fewer threads than were asked for, which then do more tasks. */
#define RANGE ((int64_t)1 << 40)

static void take_share(int64_t begin, int64_t end, void *work) {
    int64_t share = end - begin;
    take_part(work, (begin + share / 2) / share);
}

static as_parallel_for *pool;

void as_use_pool(as_parallel_for *parallel_for) { pool = parallel_for; }

/* Gives the job its words and its workspace. Returns an as_status. */
static int64_t prepare(job *work, void *const *buffers, int64_t arena_bytes) {
    const as_plan *plan = work->plan;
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
    work->words = words;
    int64_t bytes = workspace_bytes(work);
    if (!reserve(&memory->workspace, bytes)) return bytes == -AS_UNKNOWN_FORMAT ? -bytes : AS_NO_MEMORY;
    work->workspace = memory->workspace.data;
    return AS_OK;
}

int64_t as_run(const as_plan *plan, void *const *buffers, int64_t arena_bytes, int64_t threads, double *seconds) {
    job work = {.offered = NO_STEP, .plan = plan, .threads = pool ? threads : 1, .seconds = seconds};
    work.takes_pairs = work.threads > 1 && !seconds;
    if ((work.status = prepare(&work, buffers, arena_bytes)) != AS_OK) return work.status;
    if (work.threads > 1) /* one thread stays out of the pool, which does not survive a fork */
        pool(0, RANGE, (RANGE + threads - 1) / threads, take_share, &work);
    else
        lead(&work, 0, 0);
    return work.status;
}

int64_t as_rehearse(const as_plan *plan, void *const *buffers, int64_t arena_bytes, int64_t threads, as_logbook *log) {
    job work = {.boards = {{.log = log, .logged_until = as_seconds()}}, .plan = plan, .threads = threads};
    if ((work.status = prepare(&work, buffers, arena_bytes)) == AS_OK) lead(&work, 0, 0);
    as_log_entry(work.boards, AS_STEP, 0);
    return work.status;
}
