// Moves for the SoCs that have only whole blocks. The scalar unit carries what is left of each row.
#pragma once

#include "../move.h"

namespace ow {

OW_CORE void move_in(const ac::LocalTensor<u8>& to, const Move& move) {
    u32 whole = move.bytes / BLOCK * BLOCK;
    for (u32 row = 0; whole && row < move.rows; row++) {
        ac::DataCopy(to[row * move.pitch], global<u8>(move.address + row * move.stride), whole);
    }
    if (whole == move.bytes) return;
    ac::PipeBarrier<PIPE_ALL>();
    for (u32 row = 0; row < move.rows; row++) {
        auto from = global<u8>(move.address + row * move.stride);
        for (u32 i = whole; i < move.bytes; i++) to.SetValue(row * move.pitch + i, from.GetValue(i));
    }
    ac::PipeBarrier<PIPE_ALL>();
}

// The cache writes back whole lines, so the tiling gives ragged rows to one core, and it must read them afresh.
OW_CORE void move_out(const Move& move, const ac::LocalTensor<u8>& from) {
    u32 whole = move.bytes / BLOCK * BLOCK;
    for (u32 row = 0; whole && row < move.rows; row++) {
        ac::DataCopy(global<u8>(move.address + row * move.stride), from[row * move.pitch], whole);
    }
    if (whole == move.bytes) return;
    ac::PipeBarrier<PIPE_ALL>();
    flush_scalar_cache();
    for (u32 row = 0; row < move.rows; row++) {
        auto to = global<u8>(move.address + row * move.stride);
        for (u32 i = whole; i < move.bytes; i++) to.SetValue(i, from.GetValue(row * move.pitch + i));
    }
    flush_scalar_cache();
    ac::PipeBarrier<PIPE_ALL>();
}

}  // namespace ow
