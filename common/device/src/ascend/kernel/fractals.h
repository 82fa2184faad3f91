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

}  // namespace ow
