// The 310P: one core has both units, and sums leave through UB.
#pragma once

#include "blocks.h"
#include "left.h"

// The compiler never infers a kernel's type for this SoC.
#define OW_ON_MIXED KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AICORE)
#define OW_ON_VECTOR OW_ON_MIXED
#define OW_ON_CUBE OW_ON_MIXED

#define OW_WITH_UNITS(body, T, ...) body<T, true, true>(__VA_ARGS__)

namespace ow {

constexpr u32 VECTORS_PER_CORE = 1;

// One program drives both units, so a signal has always been given by the time that it is awaited.
template <u16> OW_CORE void signal_vectors() {}
template <u16> OW_CORE void signal_cube() {}
template <u16> OW_CORE void await_signal() { ac::PipeBarrier<PIPE_ALL>(); }

class SumsOut {
public:
    OW_CORE SumsOut(ac::TPipe& pipe, const Buffers& buffers) { pipe.InitBuffer(queue, 2, buffers.drain); }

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
