// Moves of any number of bytes, for the SoCs that have `DataCopyPad`.
#pragma once

#include "move.h"

namespace ow {

// An instruction takes the gap between rows, which cannot be negative. Other rows go one at a time.
OW_CORE bool has_gap(const Move& move) { return move.stride >= move.bytes && move.stride <= 0xffffffff; }

OW_CORE void move_in(const ac::LocalTensor<u8>& to, const Move& move) {
    u16 rows = has_gap(move) ? move.rows : 1;
    u32 gap = rows > 1 ? move.stride - move.bytes : 0, blocks = (move.pitch - move.bytes) / BLOCK;
    for (u32 row = 0; row < move.rows; row += rows) {
        ac::DataCopyPad(to[row * move.pitch], global<u8>(move.address + row * move.stride),
                        ac::DataCopyExtParams{rows, move.bytes, gap, blocks, 0},
                        ac::DataCopyPadExtParams<u8>{false, 0, 0, 0});
    }
}

OW_CORE void move_out(const Move& move, const ac::LocalTensor<u8>& from) {
    u16 rows = has_gap(move) ? move.rows : 1;
    u32 gap = rows > 1 ? move.stride - move.bytes : 0, blocks = (move.pitch - move.bytes) / BLOCK;
    for (u32 row = 0; row < move.rows; row += rows) {
        ac::DataCopyPad(global<u8>(move.address + row * move.stride), from[row * move.pitch],
                        ac::DataCopyExtParams{rows, move.bytes, blocks, gap, 0});
    }
}

}  // namespace ow
