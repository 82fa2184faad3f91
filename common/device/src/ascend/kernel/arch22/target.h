// The 310P: one core has both units, and sums leave through UB.
#pragma once

#include "blocks.h"
#include "left.h"

#define OW_ON_VECTOR __aicore__
#define OW_ON_CUBE __aicore__

namespace ow {

class SumsOut {
public:
    OW_CORE SumsOut(ac::TPipe& pipe, const Buffers& buffers) { pipe.InitBuffer(queue, 2, buffers.output); }

    // `columns` is whole fractals, and rows are `stride` elements apart.
    OW_CORE void store(u64 address, u32 stride, const ac::LocalTensor<f32>& sums, u32 rows, u32 columns) {
        constexpr u16 ROW = FRACTAL * sizeof(f32) / BLOCK;
        u32 height = round_up(rows, FRACTAL);
        ac::DataCopyEnhancedParams fractals;
        fractals.blockMode = ac::BlockMode::BLOCK_MODE_MATRIX;
        auto buffer = queue.AllocTensor<f32>();
        ac::DataCopy(buffer, sums, ac::DataCopyParams{1, u16(height / FRACTAL * columns / FRACTAL), 0, 0}, fractals);
        queue.EnQue(buffer);
        buffer = queue.DeQue<f32>();
        for (u32 column = 0; column < columns; column += FRACTAL) {
            ac::DataCopy(global<f32>(address + column * sizeof(f32)), buffer[column * height],
                         ac::DataCopyParams{u16(rows), ROW, 0, u16(stride * sizeof(f32) / BLOCK - ROW)});
        }
        queue.FreeTensor(buffer);
    }

private:
    ac::TQue<ac::TPosition::CO2, 1> queue;
};

}  // namespace ow
