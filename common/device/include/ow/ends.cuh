// Cumulative row counts, which say where each group or sequence ends.
#pragma once

#include <ow/tensors.cuh>
#include <ow/threads.cuh>

// How many of the first `count` ends come before any that falls or passes `total`. That one is reported, and no
// row after the valid ends has a known owner. The whole team calls it.
OW_DEVICE i64 valid_ends(const Rows& ends, i64 count, i64 total, const Report& fault) {
    // Each lane's ends are loaded together, so a hundred cost one trip to memory.
    constexpr int BATCH = 4;
    for (i64 first = 0; first < count; first += BATCH * LANES) {
        bool is_bad[BATCH];
        OW_UNROLL
        for (int i = 0; i < BATCH; i++) {
            i64 index = least(first + i * LANES + lane(), count - 1);
            i64 start = index == 0 ? 0 : index_at(ends, 0, index - 1), end = index_at(ends, 0, index);
            is_bad[i] = end < start || end > total;
        }
        OW_UNROLL
        for (int i = 0; i < BATCH; i++) {
            if (u32 bad = votes(is_bad[i])) {
                i64 valid = first + i * LANES + __ffs(bad) - 1;
                if (lane() == 0) report(fault, index_at(ends, 0, valid));
                return valid;
            }
        }
    }
    return count;
}

struct Run {
    i64 start, len;
};

// The rows of the run numbered `index`, where the first `valid` ends are valid. Run `valid` is all the rows after those.
OW_DEVICE Run run_at(const Rows& ends, i64 index, i64 valid, i64 total) {
    i64 start = index == 0 ? 0 : index_at(ends, 0, index - 1);
    return {start, (index < valid ? index_at(ends, 0, index) : total) - start};
}
