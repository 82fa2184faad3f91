// From L1 to L0. A matrix in L1 is NZ: its fractals run down each column of them.
#pragma once

namespace ow {

template <class T>
OW_CORE void load_fractals(const ac::LocalTensor<T>& to, const ac::LocalTensor<T>& from, u32 count, u32 stride) {
    ac::LoadData2DParams params;
    params.repeatTimes = count;
    params.srcStride = stride;
    ac::LoadData(to, from, params);
}

// For a right matrix whose rows run along N. In L1 it is ZZ: `bands` of 16 values of k, each `across` squares wide.
template <class T>
OW_CORE void load_transposed(const ac::LocalTensor<T>& to, const ac::LocalTensor<T>& from, u32 bands, u32 across) {
    if constexpr (SAME<T, f32>) {
        // A square is two fractals, which go to neighbouring rows of them.
        ac::LoadData2dTransposeParams params;
        params.repeatTimes = across;
        params.srcStride = 1;
        params.dstGap = 0;
        params.dstFracGap = across - 1;
        u32 band = across * FRACTAL * FRACTAL;
        for (u32 i = 0; i < bands; i++) ac::LoadDataWithTranspose(to[i * band], from[i * band], params);
    } else {
        ac::LoadData2DParams params;
        params.repeatTimes = bands * across;
        params.srcStride = 1;
        params.ifTranspose = true;
        ac::LoadData(to, from, params);
    }
}

}  // namespace ow
