// How the norms share out a row. A few lanes, a team or several teams take its vectors in turn.
#pragma once

#include <ow/launch.cuh>

#include <add.h>

// Room for one sum of each team.
using TeamSums = f32[NORM_THREADS / LANES];

// The sum over the `threads` that share a row. The whole block calls it, with other `sums` each time.
OW_DEVICE f32 sum_over_row(f32 sum, int threads, TeamSums& sums) {
    for (int bit = least(threads, LANES) / 2; bit > 0; bit /= 2) sum += from_opposite(sum, bit);
    if (threads <= LANES) return sum;
    if (lane() == 0) sums[team()] = sum;
    __syncthreads();
    int teams = threads / LANES;
    return sum_over_lanes(lane() < teams ? sums[(team() & -teams) + lane()] : 0.0f);
}

// One thread's vectors, of N elements. It keeps the first NORM_KEPT in registers, and reads the others in each pass.
template <int N>
struct RowShare {
    int threads;
    u64 index;
    // A thread past the last row has no columns, and still meets the others.
    i64 width;
    i64 first, stride;

    OW_DEVICE RowShare(u64 rows, i64 row_width, u32 sharing)
        : threads(1 << sharing),
          index((u64(blockIdx.x) * blockDim.x + threadIdx.x) >> sharing),
          width(index < rows ? row_width : 0),
          first((threadIdx.x & (threads - 1)) * N),
          stride(threads * N) {}

    // Calls `visit(i, column)` for each vector that is kept.
    template <class Visit>
    OW_DEVICE void each_kept(Visit visit) const {
        OW_UNROLL
        for (u32 i = 0; i < NORM_KEPT; i++) {
            if (first + i * stride < width) visit(i, first + i * stride);
        }
    }

    // Calls `visit(column)` for each of the others.
    template <class Visit>
    OW_DEVICE void each_other(Visit visit) const {
        _Pragma("unroll 1") for (i64 at = first + NORM_KEPT * stride; at < width; at += stride) visit(at);
    }
};
