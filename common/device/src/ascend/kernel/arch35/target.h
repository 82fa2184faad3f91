// The 950, whose L0A is NZ, like L1.
#pragma once

#include "../bytes.h"
#include "../fixpipe.h"
#include "../fractals.h"
#include "../split.h"

namespace ow {

// The matrix is `down` fractals by `across`.
template <class T>
OW_CORE void load_left(const ac::LocalTensor<T>& to, const ac::LocalTensor<T>& from, u32 down, u32 across) {
    load_fractals(to, from, down * across, 1);
}

}  // namespace ow
