// How threads work together.
//
// Kernels are written for teams of 32 lanes. A team is a warp on NVIDIA's GPUs, and a half or a quarter
// of one elsewhere, so only this file knows the warp's size.
#pragma once

#include <ow/numbers.cuh>

constexpr int LANES = 32;
static_assert(OW_WARP % LANES == 0);

OW_DEVICE int lane() { return threadIdx.x % LANES; }
OW_DEVICE int team() { return threadIdx.x / LANES; }

// `threadIdx.x`, read anew. What follows from it is then worked out on the spot, and not kept in
// registers all through a loop.
OW_DEVICE u32 fresh_thread_index() {
#if OW_PTX
    return ptx::thread_index();
#else
    return threadIdx.x;
#endif
}

// The first lane of this team within its warp. Masks have no room for more than 64.
OW_DEVICE int team_start() { return OW_WARP == LANES ? 0 : team() % 2 * LANES; }
OW_DEVICE u64 team_mask() { return u64(~0u) << team_start(); }

template <class T>
OW_DEVICE T from_lane(T value, int source) {
    return __shfl_sync(team_mask(), value, source, LANES);
}

template <class T>
OW_DEVICE T from_opposite(T value, int bit) {
    return __shfl_xor_sync(team_mask(), value, bit, LANES);
}

// A bit for each lane of the team.
OW_DEVICE u32 votes(bool vote) { return u32(__ballot_sync(team_mask(), vote) >> team_start()); }

// Orders the team's reads and writes.
OW_DEVICE void sync_team() { __syncwarp(team_mask()); }

// Combines the values of each WIDTH consecutive lanes. They all get the same bits.
template <int WIDTH = LANES, class T, class Combine>
OW_DEVICE T reduce(T value, Combine combine) {
    OW_UNROLL
    for (int bit = WIDTH / 2; bit > 0; bit /= 2) value = combine(value, from_opposite(value, bit));
    return value;
}

template <int WIDTH = LANES>
OW_DEVICE f32 sum_over_lanes(f32 value) {
    return reduce<WIDTH>(value, [](f32 a, f32 b) { return a + b; });
}

template <int WIDTH = LANES>
OW_DEVICE f32 max_over_lanes(f32 value) {
    return reduce<WIDTH>(value, [](f32 a, f32 b) { return fmaxf(a, b); });
}

OW_DEVICE u32 sum_over_lanes(u32 value) {
#if OW_PTX
    return ptx::warp_sum(value);
#else
    return reduce(value, [](u32 a, u32 b) { return a + b; });
#endif
}

OW_DEVICE u32 max_over_lanes(u32 value) {
#if OW_PTX
    return ptx::warp_max(value);
#else
    return reduce(value, [](u32 a, u32 b) { return greatest(a, b); });
#endif
}

// The sum of `value` over this lane and those before it.
OW_DEVICE u32 running_sum(u32 value) {
    OW_UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        u32 earlier = from_lane(value, greatest(lane() - distance, 0));
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// One piece of one of several items.
struct Piece {
    i64 item;  // -1 if there are not so many pieces.
    u32 index;
};

// Finds the piece numbered `wanted`, where item i has `pieces(i)`. This is how a block learns its work
// from sizes that only the device knows. The whole team calls it.
template <class Pieces>
OW_DEVICE Piece find_piece(u32 wanted, i64 items, Pieces pieces) {
    // Each lane's items are loaded together, so a hundred items cost one trip to memory.
    constexpr int BATCH = 4;
    for (i64 first = 0; first < items; first += BATCH * LANES) {
        u32 counts[BATCH];
        OW_UNROLL
        for (int i = 0; i < BATCH; i++) {
            i64 item = first + i * LANES + lane();
            counts[i] = item < items ? pieces(item) : 0;
        }
        OW_UNROLL
        for (int i = 0; i < BATCH; i++) {
            u32 end = running_sum(counts[i]), past = votes(end > wanted);
            if (past) {
                int owner = __ffs(past) - 1;
                return {first + i * LANES + owner, wanted - from_lane(end - counts[i], owner)};
            }
            wanted -= from_lane(end, LANES - 1);
        }
    }
    return {-1, wanted};
}
