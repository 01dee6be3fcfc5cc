/* All that differs between Linux, macOS and Windows on the C side. platforms.py is the Python side.
   Include it before any other header. */
#pragma once

#define _GNU_SOURCE
#include <stdlib.h>

enum { AS_CACHE_LINE = 64 };

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

static inline void *as_allocate(size_t bytes) { return _aligned_malloc(bytes, AS_CACHE_LINE); }
static inline void as_free(void *data) { _aligned_free(data); }

static inline void as_nap(void) { SwitchToThread(); } /* the shortest sleep here takes milliseconds */

static inline double as_seconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

typedef DWORD as_thread_key;
static inline int as_make_key(as_thread_key *key, void (*at_exit)(void *)) {
    return (*key = FlsAlloc(at_exit)) != FLS_OUT_OF_INDEXES;
}
static inline void *as_get_key(as_thread_key key) { return FlsGetValue(key); }
static inline int as_set_key(as_thread_key key, void *value) { return FlsSetValue(key, value); }

#else
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

/* Aligned to a cache line, or null. A large block asks for huge pages, since its page faults can cost more than the
   work that is done in it. */
static inline void *as_allocate(size_t bytes) {
    enum { HUGE_PAGE = 2 << 20 };
    void *data;
    if (posix_memalign(&data, bytes >= HUGE_PAGE ? (size_t)HUGE_PAGE : (size_t)AS_CACHE_LINE, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= HUGE_PAGE) madvise(data, bytes, MADV_HUGEPAGE); /* only a hint: it may fail */
#endif
    return data;
}
static inline void as_free(void *data) { free(data); }

/* Lets other threads have the core for a short while. */
static inline void as_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

static inline double as_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* One pointer for each thread, which `at_exit` gets when the thread ends. Making and setting return whether they could. */
typedef pthread_key_t as_thread_key;
static inline int as_make_key(as_thread_key *key, void (*at_exit)(void *)) { return !pthread_key_create(key, at_exit); }
static inline void *as_get_key(as_thread_key key) { return pthread_getspecific(key); }
static inline int as_set_key(as_thread_key key, void *value) { return !pthread_setspecific(key, value); }
#endif
