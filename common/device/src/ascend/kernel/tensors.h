// Finding a core's tiles, and the rows and single elements of global tensors.
#pragma once

#include "base.h"

namespace ow {

struct Tile {
    u64 row, column;
    u32 rows;
    u64 columns;
};

// This core's share of the tiles.
class Walk {
public:
    OW_CORE explicit Walk(const Tiles& tiles) : Walk(tiles, ac::GetBlockIdx()) {}
    OW_CORE Walk(const Tiles& tiles, u32 core) : tiles(tiles), number(core), end(tiles.rows) {}

    OW_CORE bool next(Tile& tile) {
        u64 across = (tiles.columns + tiles.tile_columns - 1) / tiles.tile_columns;
        u64 row = start + number / across * tiles.tile_rows, column = number % across * tiles.tile_columns;
        if (row >= end) {
            number -= div_ceil(end - start, tiles.tile_rows) * across;
            start = end;
            return false;
        }
        tile = {row, column, u32(least<u64>(tiles.tile_rows, end - row)),
                least(tiles.tile_columns, tiles.columns - column)};
        number += tiles.cores;
        return true;
    }

    // Ends the walk at `row`. It may then go on to a later row, where the cores keep their turns.
    OW_CORE void stop_at(u64 row) { end = row; }

private:
    const Tiles& tiles;
    u64 number, start = 0, end;
};

OW_CORE u32 size_of(u32 dtype) {
    return dtype == I64 ? 8 : dtype == F32 || dtype == I32 ? 4 : dtype == F16 || dtype == BF16 || dtype == I16 ? 2 : 1;
}

OW_CORE u64 address_of(const Rows& tensor, u64 row, u64 column) {
    u64 address = tensor.data + column * tensor.step;
    for (u32 axis = 0; axis + 1 < tensor.axes; axis++) {
        address += row % tensor.extents[axis] * tensor.strides[axis];
        row /= tensor.extents[axis];
    }
    return tensor.axes ? address + row * tensor.strides[tensor.axes - 1] : address;
}

// How many of `most` rows from `row` on are one stride apart.
OW_CORE u32 run_of(const Rows& tensor, u64 row, u32 most) {
    return tensor.axes < 2 ? most : least<u64>(most, tensor.extents[0] - row % tensor.extents[0]);
}

// Moves a tile into UB, where its rows are `pitch` bytes apart.
OW_CORE void load(const ac::LocalTensor<u8>& to, u32 pitch, const Rows& from, const Tile& tile) {
    for (u32 done = 0, rows; done < tile.rows; done += rows) {
        rows = run_of(from, tile.row + done, tile.rows - done);
        u64 address = address_of(from, tile.row + done, tile.column);
        move_in(to[done * pitch], {address, from.strides[0], pitch, rows, u32(tile.columns) * size_of(from.dtype)});
    }
}

OW_CORE void store(const Rows& to, const Tile& tile, const ac::LocalTensor<u8>& from, u32 pitch) {
    for (u32 done = 0, rows; done < tile.rows; done += rows) {
        rows = run_of(to, tile.row + done, tile.rows - done);
        u64 address = address_of(to, tile.row + done, tile.column);
        move_out({address, to.strides[0], pitch, rows, u32(tile.columns) * size_of(to.dtype)}, from[done * pitch]);
    }
}

// These go through the scalar unit.

OW_CORE i64 integer_at(const Rows& tensor, u64 row, u64 column) {
    u64 address = address_of(tensor, row, column);
    if (tensor.dtype == I64) return global<i64>(address).GetValue(0);
    return tensor.dtype == I32 ? global<i32>(address).GetValue(0) : global<i16>(address).GetValue(0);
}

OW_CORE f32 float_at(const Rows& tensor, u64 row, u64 column) {
    u64 address = address_of(tensor, row, column);
    if (tensor.dtype == F32) return global<f32>(address).GetValue(0);
    if (tensor.dtype == F16) return f32(global<half>(address).GetValue(0));
    union {
        u32 bits;
        f32 value;
    } widened = {u32(global<u16>(address).GetValue(0)) << 16};
    return widened.value;
}

// Tells the host of a bad index. Each core has a line of its own for that, which keeps the first: it may cause others.
OW_CORE void report(const Report& to, i64 index) {
    auto words = global<u64>(to.words + ac::GetBlockIdx() * LINE);
    if (words.GetValue(1)) return;
    words.SetValue(0, u64(index));
    words.SetValue(1, to.definition);
    words.SetValue(2, to.expectation);
    flush_scalar_cache();
}

// The poison of an index: it is out of range for whichever kernel reads it next.
constexpr i32 BAD_INDEX = -2;

// An index from `lowest`, which is 0 or -1, to below `bound`. Any other is reported, and becomes `BAD_INDEX`.
OW_CORE i64 checked(i64 index, i64 lowest, u64 bound, const Report& bad) {
    if (index >= lowest && index < i64(bound)) return index;
    report(bad, index);
    return BAD_INDEX;
}

}  // namespace ow
