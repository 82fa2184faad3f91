// One move between global memory and UB.
#pragma once

namespace ow {

struct Move {
    u64 address;
    // Bytes from one row to the next in global memory, where they may be any, and in UB, where they are whole blocks.
    i64 stride;
    u32 pitch;
    u32 rows, bytes;
};

}  // namespace ow
