// Which rows of which group a block of a product has. `Params` has the fields of `ProductParams` that say so.
#pragma once

#include <ow/ends.cuh>

#include <gemm.h>

// In place of a group: the rows past the last end, which are zeros, and those from a bad end on, which are NaN.
constexpr i64 PAST_THE_ENDS = -1, PAST_A_BAD_END = -2;

struct Work {
    i64 group, first;
    int rows;

    // What each sum is before any product is added to it.
    OW_DEVICE f32 first_sum() const { return group == PAST_A_BAD_END ? NOT_A_NUMBER : 0; }
};

// The whole team calls it.
template <int ROWS, class Params>
OW_DEVICE Work find_work(const Params& p, u32 tile) {
    Run run = {0, p.rows};
    i64 group = 0;
    if (p.grouping == BY_ROW) {
        Quotient slot = divide(tile, p.choices);
        group = index_at(p.groups, slot.whole, slot.rest);
        return {group, tile, u64(group) < u64(p.group_count)};
    }
    if (p.grouping == BY_ENDS) {
        // Ends that come with slots are our own sort's, and no row follows them.
        i64 valid = p.slots ? p.group_count : valid_ends(p.groups, p.group_count, p.rows, p.bad_end);
        auto run_of = [&](i64 index) { return run_at(p.groups, index, valid, p.rows); };
        Piece piece = find_piece(tile, valid + !p.slots, [&](i64 i) { return u32(div_ceil<i64>(run_of(i).len, ROWS)); });
        if (piece.item < 0) return {};
        run = run_of(piece.item), tile = piece.index;
        group = piece.item < valid ? piece.item : valid < p.group_count ? PAST_A_BAD_END : PAST_THE_ENDS;
    }
    i64 skipped = i64(tile) * ROWS;
    return {group, run.start + skipped, int(least<i64>(ROWS, run.len - skipped))};
}

template <class Params>
OW_DEVICE u64 slot_of(const Params& p, i64 index) {
    return p.slots ? reinterpret_cast<const i32*>(p.slots)[index] : index;
}
