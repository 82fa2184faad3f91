// Before the 950, L0A is ZZ: its fractals run along each row of them.
#pragma once

#include "../fractals.h"

namespace ow {

// The matrix is `down` fractals by `across`.
template <class T>
OW_CORE void load_left(const ac::LocalTensor<T>& to, const ac::LocalTensor<T>& from, u32 down, u32 across) {
    constexpr u32 SIZE = FRACTAL * BLOCK / sizeof(T);
    for (u32 row = 0; row < down; row++) load_fractals(to[row * across * SIZE], from[row * SIZE], across, down);
}

}  // namespace ow
