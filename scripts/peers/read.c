// Reads memory and does nothing else with it: what a product that is bound by memory is compared with.

#include <omp.h>
#include <stddef.h>
#include <stdint.h>

enum { LINE = 64, AHEAD = 4096 };

// Each thread takes a share of the bytes, as so many streams that advance together.
uint64_t read_lines(const unsigned char* bytes, size_t size, size_t streams, int threads) {
    uint64_t sum = 0;
#pragma omp parallel num_threads(threads) reduction(+ : sum)
    {
        size_t length = size / omp_get_num_threads() / streams / LINE * LINE;
        const unsigned char* own = bytes + omp_get_thread_num() * streams * length;
        for (size_t at = 0; at < length; at += LINE) {
            for (size_t stream = 0; stream < streams; ++stream) {
                __builtin_prefetch(own + stream * length + at + AHEAD / streams, 0, 2);
                sum += own[stream * length + at];
            }
        }
    }
    return sum;
}
