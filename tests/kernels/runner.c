/* Runs kernels for the tests in a process of its own, which may be sanitized or emulated.

   A request is a header, the step's words, its relocations, the words that are to hold a template's function, and each
   buffer's size and bytes. The reply is the status and the buffers. Each buffer is allocated at
   its exact size, so a sanitizer sees any overrun. */
#include "team/platform.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define FUNCTION_IN(path) GetProcAddress(LoadLibraryA(path), "function")
__attribute__((constructor)) static void pipes_carry_bytes(void) { _setmode(0, _O_BINARY), _setmode(1, _O_BINARY); }
#else
#include <dlfcn.h>
#define FUNCTION_IN(path) dlsym(dlopen(path, RTLD_LAZY), "function")
#endif

static const as_plan_step KERNELS[] = {{as_matmul, as_matmul_workspace, 0},
                                       {as_conv, as_conv_workspace, 0},
                                       {as_attention, as_attention_workspace, 0},
                                       {as_group_stats, as_group_stats_workspace, 0},
                                       {as_unpack, 0, 0},
                                       {as_paged_attention, as_paged_attention_workspace, 0},
                                       {as_quantize_panels, as_quantize_panels_workspace, 0},
                                       {as_quantize_blocks, 0, 0}};

static void *receive(int64_t bytes) {
    void *data = as_allocate(bytes);
    if (fread(data, 1, bytes, stdin) != (size_t)bytes) exit(2);
    return data;
}

typedef struct {
    void (*run)(int64_t, int64_t, void *);
    int64_t begin, end;
    void *context;
    pthread_t thread;
} share;

static void *run_share(void *pointer) {
    share *own = pointer;
    own->run(own->begin, own->end, own->context);
    return NULL;
}

/* Stands in for torch's pool. */
static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *),
                            void *context) {
    int64_t count = (end - begin + grain - 1) / grain;
    share shares[count];
    for (int64_t i = 0; i < count; i++, begin += grain) {
        shares[i] = (share){run, begin, begin + grain < end ? begin + grain : end, context};
        if (i && pthread_create(&shares[i].thread, NULL, run_share, &shares[i])) exit(3);
    }
    run_share(&shares[0]);
    for (int64_t i = 1; i < count; i++) pthread_join(shares[i].thread, NULL);
    return 0;
}

int main(void) {
    as_use_pool(parallel_for);
    struct {
        int64_t kernel, threads, words, relocations, functions, buffers;
    } header;
    while (fread(&header, sizeof header, 1, stdin)) {
        int64_t *words = receive(8 * header.words);
        as_relocation *relocations = receive(16 * header.relocations);
        int64_t *functions = receive(8 * header.functions);
        for (int64_t i = 0; i < header.functions; i++) { /* the word holds the number of its library */
            char path[32];
            snprintf(path, sizeof path, "./%d.so", (int)words[functions[i]]);
            words[functions[i]] = (intptr_t)FUNCTION_IN(path);
        }
        int64_t *sizes = receive(8 * header.buffers);
        void *buffers[header.buffers];
        for (int64_t i = 0; i < header.buffers; i++) buffers[i] = receive(sizes[i]);

        as_plan plan = {&KERNELS[header.kernel], words, relocations, 1, header.words, header.relocations};
        int64_t reply[1] = {as_run(&plan, buffers, 0, header.threads, NULL)};
        as_release(); /* so that the next workspace is of its exact size too */

        fwrite(reply, sizeof reply, 1, stdout);
        for (int64_t i = 0; i < header.buffers; i++) fwrite(buffers[i], 1, sizes[i], stdout), as_free(buffers[i]);
        fflush(stdout);
        as_free(words), as_free(relocations), as_free(functions), as_free(sizes);
    }
    return 0;
}
