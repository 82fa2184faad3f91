// The sequences of a batch, as kernels may trust them: their tokens exist, and their slots are in range.
#pragma once

#include <ow/ends.cuh>
#include <ow/launch.cuh>

#include <recurrent.h>

constexpr i32 NO_SLOT = -1;

// After the batch's own comes one more, the *spare* sequence, with no slots and with the tokens that belong to none.
struct Sequence {
    u32 start, len;
    i32 initial_slot, final_slot;
    // Whether it has a bad index. It then reads no state, and all that it writes is NaN.
    u32 is_poisoned;
};
static_assert(sizeof(Sequence) == SEQUENCE_WORDS * sizeof(u32));

OW_DEVICE i32 slot_or_none(const BatchParams& batch, i64 slot) { return u64(slot) < batch.slots ? i32(slot) : NO_SLOT; }

// An entry of `token_slots`, which may be out of range.
OW_DEVICE i64 token_slot_entry(const BatchParams& batch, u32 token) {
    return batch.token_slots.slots.data ? index_at(batch.token_slots.slots, 0, token) : NO_SLOT;
}

// Reports an entry that is neither a slot nor -1.
OW_DEVICE bool is_out_of_range(const BatchParams& batch, const SlotList& list, i64 entry) {
    if (entry == slot_or_none(batch, entry)) return false;
    report(list.out_of_range, entry);
    return true;
}

// How many sequences come before the first bad end. The whole team calls it.
OW_DEVICE u32 valid_sequences(const BatchParams& batch) {
    return batch.has_ends ? valid_ends(batch.ends, batch.sequences, batch.tokens, batch.bad_end) : batch.sequences;
}

// What the arguments say of one sequence, whatever slots the others use. The first with a bad end takes all the tokens
// that are left.
OW_DEVICE Sequence read_sequence(const BatchParams& batch, u32 index, u32 valid) {
    Run run = {index, index < batch.sequences};
    if (batch.has_ends) run = index > valid ? Run{batch.tokens, 0} : run_at(batch.ends, index, valid, batch.tokens);
    if (index == batch.sequences) return {u32(run.start), u32(run.len), NO_SLOT, NO_SLOT, false};
    i64 initial = index_at(batch.initial_slots.slots, 0, index);
    i64 last = index_at(batch.final_slots.slots, 0, index);
    bool is_poisoned = index >= valid || is_out_of_range(batch, batch.initial_slots, initial) ||
                       is_out_of_range(batch, batch.final_slots, last);
    return {u32(run.start), u32(run.len), slot_or_none(batch, initial), slot_or_none(batch, last), is_poisoned};
}

// The last sequence, the spare one included, for which `has_begun(index)` holds. It must hold for all before that.
template <class HasBegun>
OW_DEVICE u32 last_sequence_that(const BatchParams& batch, HasBegun has_begun) {
    u32 low = 0, high = batch.sequences;
    while (low < high) {
        u32 middle = high - (high - low) / 2;
        if (has_begun(middle)) low = middle;
        else high = middle - 1;
    }
    return low;
}

// Those that `check.cu` has found. A lone sequence can conflict with none, so it is read from the arguments instead.
struct Sequences {
    const BatchParams& batch;
    u32 valid;

    // The whole team calls it.
    OW_DEVICE Sequences(const BatchParams& batch) : batch(batch), valid(batch.checked ? 0 : valid_sequences(batch)) {}

    OW_DEVICE Sequence operator[](u32 index) const {
        return batch.checked ? reinterpret_cast<const Sequence*>(batch.checked)[index] : read_sequence(batch, index, valid);
    }
};
