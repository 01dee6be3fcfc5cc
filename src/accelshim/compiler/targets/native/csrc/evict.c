#include "prefetch.h"
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

void as_evict(const char *data, int64_t bytes) {
    unsigned eax, ebx = 0, ecx, edx;
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    for (int64_t at = 0; at < bytes; at += AS_LINE) {
        if (ebx & bit_CLFLUSHOPT) /* the older instruction may wait for each line in turn */
            __asm__ volatile("clflushopt %0" : : "m"(data[at]));
        else
            __asm__ volatile("clflush %0" : : "m"(data[at]));
    }
    __asm__ volatile("mfence" : : : "memory");
}
#elif defined(__aarch64__) && defined(__linux__)
void as_evict(const char *data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += AS_LINE) __asm__ volatile("dc civac, %0" : : "r"(data + at));
    __asm__ volatile("dsb sy" : : : "memory");
}
#else
void as_evict(const char *data, int64_t bytes) { (void)data, (void)bytes; }
#endif
