// Work on all the rows of a tile at once, with no trip through the scalar unit.
//
// A tile's rows are `KEY_BLOCK` floats. An instruction takes 64 lanes of every row, one row in each of its repeats.
#pragma once

#include <lanes.h>

namespace ow {

class Rowwise {
public:
    // Floats in a block. A vector with a number for each row is padded to whole blocks.
    static constexpr u32 LANES = BLOCK / sizeof(f32);

    // `spare` has two blocks for each row, padding included.
    OW_CORE Rowwise(const ac::LocalTensor<f32>& spare, u32 rows) : blocks(spare), more(spare[rows * LANES]) {}

    OW_CORE void maxima(const Floats& to, const Floats& tile) const { reduce<true>(to, tile); }
    OW_CORE void sums(const Floats& to, const Floats& tile) const { reduce<false>(to, tile); }

    // Takes a number for each row, which the four operations below then apply to all of that row.
    OW_CORE void broadcast(const Floats& numbers) const {
        ac::Brcb(blocks, numbers.at, div_ceil<u32>(numbers.count, LANES), ac::BrcbRepeatParams{1, REPEAT / LANES});
        done();
    }

#define OW_ROWWISE(name, Call)                                                                   \
    OW_CORE void name(const Floats& tile) const {                                                \
        const ac::BinaryRepeatParams strides = {1, 1, 0, ROW_BLOCKS, ROW_BLOCKS, 1};             \
        for (u32 lane = 0; lane < KEY_BLOCK; lane += REPEAT) {                                   \
            ac::Call(tile.at[lane], tile.at[lane], blocks, u64(REPEAT), rows_of(tile), strides); \
        }                                                                                        \
        done();                                                                                  \
    }
    OW_ROWWISE(add, Add)
    OW_ROWWISE(subtract, Sub)
    OW_ROWWISE(multiply, Mul)
    OW_ROWWISE(divide, Div)
#undef OW_ROWWISE

    // Stores `value` in every column but those from `begin` to `end`, whatever was there.
    static OW_CORE void fill_outside(const Floats& tile, i64 begin, i64 end, f32 value) {
        for (i64 lane = 0; lane < KEY_BLOCK; lane += REPEAT) {
            u64 mask[2] = {lanes_below(begin - lane) | ~lanes_below(end - lane), 0};
            if (mask[0]) ac::Duplicate(tile.at[lane], value, mask, rows_of(tile), 1, ROW_BLOCKS);
        }
        done();
    }

private:
    static constexpr u32 REPEAT = 64;
    static constexpr u8 ROW_BLOCKS = KEY_BLOCK / LANES;

    static OW_CORE void done() { ac::PipeBarrier<PIPE_V>(); }
    static OW_CORE u32 rows_of(const Floats& tile) { return tile.count / KEY_BLOCK; }
    static OW_CORE u64 lanes_below(i64 lane) { return lane <= 0 ? 0 : lane >= REPEAT ? ~u64(0) : (u64(1) << lane) - 1; }

    // Each block of a repeat becomes one number.
    template <bool MAXIMUM>
    static OW_CORE void fold(const ac::LocalTensor<f32>& to, const ac::LocalTensor<f32>& from, u32 repeats,
                             u32 stride) {
        if constexpr (MAXIMUM) ac::BlockReduceMax(to, from, repeats, i32(REPEAT), 1, 1, stride);
        else ac::BlockReduceSum(to, from, repeats, i32(REPEAT), 1, 1, stride);
        done();
    }

    // A row is folded into a block, and then the blocks of eight rows into one.
    template <bool MAXIMUM>
    OW_CORE void reduce(const Floats& to, const Floats& tile) const {
        u32 rows = rows_of(tile);
        Floats first = {blocks, i32(rows * LANES)}, next = {more, first.count};
        fold<MAXIMUM>(blocks, tile.at, rows, ROW_BLOCKS);
        for (u32 lane = REPEAT; lane < KEY_BLOCK; lane += REPEAT) {
            fold<MAXIMUM>(more, tile.at[lane], rows, ROW_BLOCKS);
            if constexpr (MAXIMUM) first.set_greatest(first, next);
            else first += next;
        }
        fold<MAXIMUM>(to.at, blocks, div_ceil(rows, LANES), REPEAT / LANES);
    }

    const ac::LocalTensor<f32> blocks, more;
};

}  // namespace ow
