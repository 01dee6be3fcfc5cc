/* Runs kernels for the tests in a process of its own, which may be sanitized or emulated.

   A request is a header, the step's words, its relocations, the words that are to hold a template's function, and each
   buffer's size and bytes. The reply is the status, the number of variants and the buffers. Each buffer is allocated at
   its exact size, so a sanitizer sees any overrun. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static const as_plan_step KERNELS[] = {{as_matmul, as_matmul_workspace, 0},
                                       {as_conv, as_conv_workspace, 0},
                                       {as_attention, as_attention_workspace, 0},
                                       {as_group_stats, as_group_stats_workspace, 0},
                                       {as_unpack, 0, 0}};

static void *receive(int64_t bytes) {
    void *data = malloc(bytes);
    if (fread(data, 1, bytes, stdin) != (size_t)bytes) exit(2);
    return data;
}

int main(void) {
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
            words[functions[i]] = (intptr_t)dlsym(dlopen(path, RTLD_LAZY), "function");
        }
        int64_t *sizes = receive(8 * header.buffers);
        void *buffers[header.buffers];
        for (int64_t i = 0; i < header.buffers; i++) buffers[i] = receive(sizes[i]);

        as_plan plan = {&KERNELS[header.kernel], words, relocations, 1, header.words, header.relocations, 0};
        int64_t reply[2] = {as_run(&plan, buffers, header.threads, NULL)};
        if (header.kernel < 2) reply[1] = (header.kernel ? as_conv_variants : as_matmul_variants)(words);
        as_release(); /* so that the next workspace is of its exact size too */

        fwrite(reply, sizeof reply, 1, stdout);
        for (int64_t i = 0; i < header.buffers; i++) fwrite(buffers[i], 1, sizes[i], stdout), free(buffers[i]);
        fflush(stdout);
        free(words), free(relocations), free(functions), free(sizes);
    }
    return 0;
}
