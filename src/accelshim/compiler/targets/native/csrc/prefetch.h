/* Software prefetch: a queue of memory that is needed next, which compute loops drain a few lines at a time. */
#pragma once

#include "block.h"

#pragma GCC visibility push(hidden)

enum { AS_LINE = 64, AS_MAX_STREAMS = 12 };

/* At least `floats`, and such that things this far apart fall into different sets of a cache. */
AS_INLINE int64_t as_odd_lines(int64_t floats) { return (as_ceil_div(floats, AS_LINE / 4) | 1) * (AS_LINE / 4); }

/* Runs of cache lines, `stride` bytes apart. */
typedef struct {
    uintptr_t next, run_end;
    int64_t run_bytes, stride, lines, is_written;
} as_stream;

typedef struct {
    int64_t first, count, pace;
    as_stream streams[AS_MAX_STREAMS];
} as_lookahead;

AS_INLINE void as_prefetch_nothing(as_lookahead *ahead) { ahead->first = ahead->count = ahead->pace = 0; }

/* Adds a view's first rows x cols to the queue, if they are dense one way and there is room. */
void as_prefetch_later(as_lookahead *ahead, const as_view *view, int64_t rows, int64_t cols);

/* The same for memory that will be written to. */
void as_prefetch_output(as_lookahead *ahead, const as_view *view, int64_t rows, int64_t cols);

/* Adds what as_run_epilogue will read and write for this part of the output. */
void as_prefetch_epilogue(as_lookahead *ahead, const as_epilogue *epilogue, int64_t row, int64_t col, int64_t rows,
                         int64_t cols);

/* Spreads the queue over this many calls of as_prefetch_some. */
void as_set_pace(as_lookahead *ahead, int64_t calls);

/* Also takes the line from any other core that has read it, for which a store would have to wait. */
AS_INLINE void as_prefetch_to_write(const void *line) {
#if AS_X86
    __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* Fetches a stream's next line, and moves on. The caller keeps the position, so that it can stay in registers. */
AS_INLINE void as_prefetch_line(const as_stream *stream, uintptr_t *next, uintptr_t *run_end) {
    if (stream->is_written) as_prefetch_to_write((const void *)*next);
    else __builtin_prefetch((const void *)*next, 0, 2);
    if ((*next += AS_LINE) == *run_end) *run_end += stream->stride, *next = *run_end - stream->run_bytes;
}

AS_INLINE void as_prefetch_some(as_lookahead *ahead) {
    if (ahead->first == ahead->count) return;
    as_stream *stream = &ahead->streams[ahead->first];
    uintptr_t next = stream->next, run_end = stream->run_end;
    for (int64_t i = ahead->pace; i > 0; i--) /* the last few may lie past the view, which is harmless */
        as_prefetch_line(stream, &next, &run_end);
    stream->next = next, stream->run_end = run_end;
    if ((stream->lines -= ahead->pace) <= 0) ahead->first++;
}

/* One call of as_prefetch_some, spread over the `steps` of a loop that calls as_drip: a line at most in each. */
typedef struct {
    uintptr_t next, run_end;
    int64_t lines, steps, owed;
    as_stream *stream;
} as_trickle;

AS_INLINE as_trickle as_start_trickle(as_lookahead *ahead, int64_t steps) {
    as_stream *stream = &ahead->streams[ahead->first];
    if (ahead->first == ahead->count) return (as_trickle){.steps = steps};
    return (as_trickle){stream->next, stream->run_end, as_min(ahead->pace, steps), steps, 0, stream};
}

AS_INLINE void as_drip(as_trickle *trickle) {
    if ((trickle->owed += trickle->lines) < trickle->steps) return;
    trickle->owed -= trickle->steps;
    as_prefetch_line(trickle->stream, &trickle->next, &trickle->run_end);
}

AS_INLINE void as_end_trickle(as_lookahead *ahead, const as_trickle *trickle) {
    if (!trickle->lines) return;
    trickle->stream->next = trickle->next, trickle->stream->run_end = trickle->run_end;
    if ((trickle->stream->lines -= trickle->lines) <= 0) ahead->first++;
}

#pragma GCC visibility pop
