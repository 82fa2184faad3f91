// A vector core's buffers, and tiles on their way through them.
//
// Every operand arrives through one pair of buffers, and every result leaves through another. The scalar unit
// only issues work, and runs ahead, so one buffer of a pair is being moved while the vector unit has the other.
#pragma once

#include "lanes.h"
#include "tensors.h"

namespace ow {

// T is the dtype of the kernel's variant. Floats are computed in f32, and any tensor may be f32 instead of T.
template <class T>
class VectorCore {
public:
    OW_CORE VectorCore(ac::TPipe& pipe, const Tiles& tiles) : pitch(tiles.pitch), size(tiles.tile_rows * tiles.pitch) {
        if (tiles.buffers.input) pipe.InitBuffer(input, 2, tiles.buffers.input);
        pipe.InitBuffer(output, 2, tiles.buffers.output);
        if (tiles.buffers.scratch) pipe.InitBuffer(scratch, tiles.buffers.scratch);
    }

    // The scratch tile of this number, as far as `rows` reach. The spare bytes follow the last.
    template <class U = f32>
    OW_CORE Lanes<U> lanes(u32 number, u32 rows) {
        return {scratch.Get<u8>()[number * size * sizeof(f32)].template ReinterpretCast<U>(), i32(rows * pitch)};
    }

    // A tile arrives in three steps, of which the second is any number of calls of `fetch`.
    OW_CORE void begin_read() { arriving = input.AllocTensor<u8>(); }

    OW_CORE void fetch(u32 first_row, const Rows& from, const Tile& tile) {
        u32 bytes = pitch * size_of(from.dtype);
        load(arriving[first_row * bytes], bytes, from, tile);
    }

    template <class U>
    OW_CORE void end_read(const Lanes<U>& to, u32 dtype) {
        if (dtype == F32) end_read_of<U>(to);
        else end_read_of<T>(to);
    }

    template <class Stored, class U>
    OW_CORE void end_read_of(const Lanes<U>& to) {
        input.EnQue(arriving);
        auto buffer = input.DeQue<u8>();
        to.set(buffer.template ReinterpretCast<Stored>());
        input.FreeTensor(buffer);
    }

    // A tensor that is absent reads as zeros.
    template <class U>
    OW_CORE void read(const Lanes<U>& to, const Rows& from, const Tile& tile) {
        if (!from.data) return to.fill(0);
        begin_read();
        fetch(0, from, tile);
        end_read(to, from.dtype);
    }

    // A result is put in a buffer, which is then sent.
    template <class U>
    OW_CORE Lanes<U> begin_write(u32 rows) {
        leaving = output.AllocTensor<u8>();
        return {leaving.template ReinterpretCast<U>(), i32(rows * pitch)};
    }

    OW_CORE void end_write(const Rows& to, const Tile& tile) {
        output.EnQue(leaving);
        auto buffer = output.DeQue<u8>();
        store(to, tile, buffer, pitch * size_of(to.dtype));
        output.FreeTensor(buffer);
    }

    template <class Stored = T, class U>
    OW_CORE void write(const Rows& to, const Tile& tile, const Lanes<U>& from) {
        begin_write<Stored>(tile.rows).set(from.at);
        end_write(to, tile);
    }

    // Rounds to T and back.
    OW_CORE void round(const Floats& x, const Floats& spare) {
        if constexpr (!SAME<T, f32>) {
            Lanes<T> narrow = {spare.at.template ReinterpretCast<T>(), x.count};
            narrow.set(x.at);
            x.set(narrow.at);
        }
    }

    const u32 pitch;

private:
    const u32 size;
    ac::TQue<ac::TPosition::VECIN, 1> input;
    ac::TQue<ac::TPosition::VECOUT, 1> output;
    ac::TBuf<ac::TPosition::VECCALC> scratch;
    ac::LocalTensor<u8> arriving, leaving;
};

// For tiles that only pass through UB: each goes out of the buffer that it came into.
using Passage = ac::TQueBind<ac::TPosition::VECIN, ac::TPosition::VECOUT, 1>;

}  // namespace ow
