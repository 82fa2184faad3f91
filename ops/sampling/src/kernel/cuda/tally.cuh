// Bins of 64-bit integers in shared memory, and a search of their running sum. Integers add up to the same bits in
// any order. Sums must stay below 2^64.
#pragma once

#include <ow/atomics.cuh>
#include <ow/threads.cuh>

OW_DEVICE u64 wide_sum_over_lanes(u64 value) {
    // The sum of 32 such parts fits 32 bits.
    constexpr int PART_BITS = 22;
    u64 sum = 0;
    OW_UNROLL
    for (int shift = 0; shift < 64; shift += PART_BITS) {
        sum += u64(sum_over_lanes(u32(value >> shift) % (1u << PART_BITS))) << shift;
    }
    return sum;
}

OW_DEVICE u64 wide_from_lane(u64 value, int source) {
    u32 high = from_lane(u32(value >> 32), source);
    return u64(high) << 32 | from_lane(u32(value), source);
}

// The sum of `value` over this lane and those before it.
OW_DEVICE u64 wide_running_sum(u64 value) {
    OW_UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        u64 earlier = wide_from_lane(value, greatest(lane() - distance, 0));
        if (lane() >= distance) value += earlier;
    }
    return value;
}

template <u32 BINS>
struct Tally {
    // One thread's consecutive bins, within the running sum of them all.
    struct Prefix {
        u32 first_bin;
        u64 before, own, total;
    };

    // The bin in which the running sum passes a position, and how far into its amount that position lies.
    struct Found {
        u32 bin;
        u64 offset, amount;
    };

    // In halves, as NVIDIA's GPUs add only 32 bits atomically in shared memory.
    struct alignas(8) Bin {
        u32 low, high;
    };

    Bin bins[BINS];
    u64 team_totals[LANES];
    Found found;

    OW_DEVICE u64 get(u32 bin) const { return u64(bins[bin].high) << 32 | bins[bin].low; }
    OW_DEVICE void set(u32 bin, u64 amount) { bins[bin] = {u32(amount), u32(amount >> 32)}; }

    OW_DEVICE void add(u32 bin, u64 amount) {
        u32 low = u32(amount);
        bool carries = atomic_add(&bins[bin].low, low) + low < low;
        u32 high = u32(amount >> 32) + carries;
        if (high) atomic_add(&bins[bin].high, high);
    }

    // The whole block calls each function from here on.

    OW_DEVICE void clear(u32 count) {
        for (u32 bin = threadIdx.x; bin < count; bin += blockDim.x) set(bin, 0);
        __syncthreads();
    }

    // Waits until every thread has filled its bins, and sums the first `count`.
    OW_DEVICE Prefix scan(u32 count) {
        __syncthreads();
        u32 share = div_ceil(count, u32(blockDim.x));
        u32 first_bin = threadIdx.x * share;
        u64 own = 0;
        for (u32 bin = first_bin; bin < least(first_bin + share, count); bin++) own += get(bin);
        u64 through = wide_running_sum(own);
        if (lane() == LANES - 1) team_totals[team()] = through;
        __syncthreads();
        u64 of_team = u32(lane()) < blockDim.x / LANES ? team_totals[lane()] : 0;
        u64 before_team = wide_sum_over_lanes(lane() < team() ? of_team : 0);
        return {first_bin, before_team + through - own, own, wide_sum_over_lanes(of_team)};
    }

    // The position must be below the total. The bin that it gives is then never an empty one.
    OW_DEVICE Found find(const Prefix& prefix, u64 position) {
        if (position >= prefix.before && position - prefix.before < prefix.own) {
            u32 bin = prefix.first_bin;
            u64 offset = position - prefix.before;
            while (offset >= get(bin)) offset -= get(bin++);
            found = {bin, offset, get(bin)};
        }
        __syncthreads();
        return found;
    }
};
