// Sums that go straight from L0C to global memory, where cube and vector cores are apart.
#pragma once

namespace ow {

class SumsOut {
public:
    OW_CORE SumsOut(ac::TPipe&, const Buffers&) {}

    // `columns` is whole fractals, and rows are `stride` elements apart.
    OW_CORE void store(u64 address, u32 stride, const ac::LocalTensor<f32>& sums, u32 rows, u32 columns) {
        ac::FixpipeParamsV220 params;
        params.nSize = columns;
        params.mSize = rows;
        params.srcStride = round_up(rows, FRACTAL);
        params.dstStride = stride;
        ac::Fixpipe(global<f32>(address), sums, params);
    }
};

}  // namespace ow
