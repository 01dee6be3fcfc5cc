#include "team/board.h"

enum { SPINS_PER_LOOK = 64 }; /* at the clock */
static const double SPIN_SECONDS = 250e-6;

/* A long wait may mean that the awaited thread has lost its core to another process. Sleeping then keeps this thread's
   claim to its own core, which spinning would use up and yielding would give away. */
void as_wait_a_little(as_wait *wait) {
    if (wait->is_long) {
        as_nap();
    } else if (++wait->spins % SPINS_PER_LOOK) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (wait->spins == SPINS_PER_LOOK) {
        wait->start = as_seconds();
    } else {
        wait->is_long = as_seconds() - wait->start > SPIN_SECONDS;
    }
}

/* The number of a task that is now this thread's, or -1. */
static int64_t take(struct as_board *board) {
    if (atomic_load_explicit(&board->untaken, memory_order_relaxed) <= 0) return -1;
    int64_t untaken = atomic_fetch_sub_explicit(&board->untaken, 1, memory_order_acquire);
    return untaken > 0 ? board->tasks - untaken : -1;
}

/* A thread takes its next task early, so that it can fetch its memory ahead. Near the end that would leave others idle. */
static int takes_early(int64_t index, int64_t tasks, int64_t threads) { return index + 3 * (threads - 1) + 1 < tasks; }

static void work_from(struct as_board *board, const as_team *self, int64_t index) {
    int64_t done = 0;
    for (; index >= 0; done++) {
        int64_t next = takes_early(index, board->tasks, self->size) ? take(board) : -1;
        board->work(self, board->context, (as_task){index, board->tasks, next});
        index = next >= 0 ? next : take(board);
    }
    atomic_fetch_sub_explicit(&board->unfinished, done, memory_order_release);
}

int as_help(struct as_board *board, as_team self) {
    int64_t index = take(board);
    if (index < 0) return 0;
    self.workspace = board->workspace;
    work_from(board, &self, index);
    return 1;
}

void as_log_entry(struct as_board *board, enum as_entry_kind kind, int64_t bytes) {
    as_logbook *log = board->log;
    if (log->count < log->capacity)
        log->entries[log->count] = (as_log_item){kind, bytes, as_seconds() - board->logged_until};
    log->count++;
    board->logged_until = as_seconds();
}

void as_share(const as_team *team, as_work *work, const void *context, int64_t tasks, int64_t bytes) {
    struct as_board *board = team->board;
    int is_logged = board && board->log && tasks > 0;
    if (is_logged) as_log_entry(board, AS_PHASE, 0);
    if (is_logged || team->size == 1 || tasks <= 1) {
        for (int64_t index = 0; index < tasks; index++) {
            work(team, context, (as_task){index, tasks, takes_early(index, tasks, team->size) ? index + 1 : -1});
            if (is_logged) as_log_entry(board, AS_TASK, bytes / tasks);
        }
        return;
    }
    board->work = work, board->context = context, board->workspace = team->workspace, board->tasks = tasks;
    atomic_store_explicit(&board->unfinished, tasks, memory_order_relaxed);
    atomic_store_explicit(&board->untaken, tasks - 1, memory_order_release);
    work_from(board, team, 0);
    for (as_wait wait = {0}; atomic_load_explicit(&board->unfinished, memory_order_acquire);) as_wait_a_little(&wait);
}
