// Lists a batch's sequences, with one block. It poisons each that has a bad index, or uses a slot that another writes.
#include <ow/atomics.cuh>

#include "batch.cuh"

namespace {

// What a slot has in place of the number of the one sequence that writes it.
constexpr u32 NO_WRITER = ~0u, SEVERAL_WRITERS = ~1u;

struct CheckBatch {
    using Params = BatchParams;
    struct Shared {};
    static constexpr int THREADS = CHECK_THREADS, BLOCKS = 1;

    // Calls `visit(entry, sequence)` for each entry of `token_slots`.
    template <class Visit>
    static OW_DEVICE void each_token(const Params& p, const Sequence* sequences, Visit visit) {
        if (!p.token_slots.slots.data) return;
        for (u32 token = threadIdx.x; token < p.tokens; token += blockDim.x) {
            u32 owner = last_sequence_that(p, [&](u32 index) { return sequences[index].start <= token; });
            visit(token_slot_entry(p, token), owner);
        }
    }

    // Calls `visit(list, slot, sequence, writes)` for each use of a slot, and waits for the whole block.
    template <class Visit>
    static OW_DEVICE void each_use(const Params& p, const Sequence* sequences, Visit visit) {
        auto use = [&](const SlotList& list, i32 slot, u32 sequence, bool writes) {
            if (slot != NO_SLOT && sequence < p.sequences) visit(list, slot, sequence, writes);
        };
        for (u32 index = threadIdx.x; index < p.sequences; index += blockDim.x) {
            use(p.initial_slots, sequences[index].initial_slot, index, false);
            use(p.final_slots, sequences[index].final_slot, index, true);
        }
        each_token(p, sequences, [&](i64 entry, u32 owner) { use(p.token_slots, slot_or_none(p, entry), owner, true); });
        __syncthreads();
    }

    static OW_DEVICE void run(const Params& p, Shared&) {
        Sequence* sequences = reinterpret_cast<Sequence*>(p.checked);
        u32* writers = reinterpret_cast<u32*>(p.writers);
        auto poison = [&](u32 sequence) { atomic_swap(&sequences[sequence].is_poisoned, true); };

        u32 valid = valid_sequences(p);
        for (u32 index = threadIdx.x; index <= p.sequences; index += blockDim.x) sequences[index] = read_sequence(p, index, valid);
        __syncthreads();
        each_token(p, sequences, [&](i64 entry, u32 owner) {
            if (is_out_of_range(p, p.token_slots, entry) && owner < p.sequences) poison(owner);
        });

        // Only the words of the slots in use are cleared, so the work does not grow with the others.
        each_use(p, sequences, [&](const SlotList&, i32 slot, u32, bool) { atomic_swap(writers + slot, NO_WRITER); });
        each_use(p, sequences, [&](const SlotList&, i32 slot, u32 sequence, bool writes) {
            u32 earlier = writes ? atomic_swap_if(writers + slot, NO_WRITER, sequence) : NO_WRITER;
            if (earlier != NO_WRITER && earlier != sequence) atomic_swap(writers + slot, SEVERAL_WRITERS);
        });
        each_use(p, sequences, [&](const SlotList& list, i32 slot, u32 sequence, bool) {
            if (writers[slot] == NO_WRITER || writers[slot] == sequence) return;
            report(list.written_by_another, slot);
            poison(sequence);
        });
    }
};

}  // namespace

OW_KERNEL(check_batch) { return entry<CheckBatch>(); }
