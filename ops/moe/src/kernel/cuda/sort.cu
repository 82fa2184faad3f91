// A stable counting sort of slots by expert, with no atomics.
//
// Each block serves one expert, and reads all the ids twice from the cache: to count its own and those
// that go before them, and then to number its own. Each team has a consecutive share of the slots.
#include <ow/launch.cuh>

#include <moe.h>

namespace {

struct Sort {
    using Params = SortParams;
    static constexpr int THREADS = SORT_THREADS, BLOCKS = 2, TEAMS = THREADS / LANES, BATCH = 4;

    // Unlike -1, which drops a slot, `unpermute` turns it into NaN.
    static constexpr i32 POISONED_SLOT = -2;

    struct Shared {
        u32 own[TEAMS], before[TEAMS];
    };

    // Calls `visit(slot, id, exists)` in every lane, for the team's slots in order. Past them the id is -1.
    template <class Visit>
    static OW_DEVICE void scan(const Params& p, Visit visit) {
        u32 share = div_ceil<u32>(p.slots, THREADS) * LANES, end = least(p.slots, (team() + 1) * share);
        for (u32 first = team() * share; first < end; first += BATCH * LANES) {
            i64 ids[BATCH];
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) {
                u32 slot = first + i * LANES + lane();
                ids[i] = slot < end ? index_at(p.ids, slot / p.k, slot % p.k) : -1;
            }
            OW_UNROLL
            for (int i = 0; i < BATCH; i++) visit(first + i * LANES + lane(), ids[i], first + i * LANES + lane() < end);
        }
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        u32 expert = blockIdx.x, own = 0, before = 0;
        u32* counts = reinterpret_cast<u32*>(p.counts);
        auto local = [&](i64 id) { return u64(id) - p.first_expert; };
        scan(p, [&](u32, i64 id, bool) { own += local(id) == expert, before += local(id) < expert; });
        if (counts && !p.only_counts) {
            before = 0;
            for (u32 other = threadIdx.x; other < expert; other += THREADS) before += least(counts[other], p.capacity);
        }
        own = sum_over_lanes(own), before = sum_over_lanes(before);
        if (lane() == 0) shared.own[team()] = own, shared.before[team()] = before;
        __syncthreads();
        u32 count = sum_over_lanes(lane() < TEAMS ? shared.own[lane()] : 0);
        u32 rank = sum_over_lanes(lane() < team() ? shared.own[lane()] : 0);
        u32 start = p.pad ? expert * p.capacity : sum_over_lanes(lane() < TEAMS ? shared.before[lane()] : 0);
        if (p.only_counts) {
            if (threadIdx.x == 0) counts[expert] = count;
            return;
        }

        i32* slot_of_row = reinterpret_cast<i32*>(p.slot_of_row);
        scan(p, [&](u32 slot, i64 id, bool exists) {
            bool is_local = local(id) < p.local_experts, is_own = is_local && local(id) == expert;
            u32 voters = votes(is_own), place = rank + __popc(voters & ((1u << lane()) - 1));
            rank += __popc(voters);
            // The first block also answers for the slots that no block has.
            if (!is_own && (is_local || expert != 0 || !exists)) return;
            bool is_bad = id != -1 && u64(id) >= p.experts;
            if (is_bad) report(p.bad_id, id);
            bool kept = is_own && place < p.capacity;
            if (kept) slot_of_row[start + place] = slot;
            if (p.row_of_slot.data) row<i32>(p.row_of_slot, slot / p.k)[slot % p.k] = kept ? i32(start + place) : is_bad ? POISONED_SLOT : -1;
        });
        if (expert >= p.local_experts) return;
        u32 end = start + (p.pad ? p.capacity : least(count, p.capacity));
        for (u64 index = u64(start) + count + threadIdx.x; index < end; index += THREADS) slot_of_row[index] = -1;
        if (threadIdx.x == 0) row<i32>(p.ends, 0)[expert] = end;
    }
};

}  // namespace

OW_KERNEL(sort) { return entry<Sort>(); }
