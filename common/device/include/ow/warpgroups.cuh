// Matrices as Hopper's tensor cores and bulk copies want them in shared memory. A warpgroup is four teams.
#pragma once

#include <ow/matrices.cuh>
#if OW_WARPGROUPS
#include <ow/ptx_hopper.cuh>
#endif

constexpr int WARPGROUP = 4 * LANES;
// The swizzle follows from addresses, and repeats after so many bytes.
constexpr int SWIZZLE_PERIOD = 1024;

// The body of a warpgroup's kernel in the code for other GPUs, where no plan launches it.
OW_DEVICE void lacks_warpgroups() {
#if OW_PTX
    __trap();
#endif
}

// 16-bit elements, in boxes of 64 columns. A box's rows of 128 bytes have no padding, and vector v of row r lies in
// place v ^ (r % 8). It must start on a multiple of SWIZZLE_PERIOD.
template <class T, int ROWS, int COLUMNS>
struct SwizzledTile {
    static constexpr int BOX = 64, BOXES = COLUMNS / BOX;
    static_assert(sizeof(T) == 2 && ROWS % 8 == 0 && COLUMNS % BOX == 0);

    alignas(16) T boxes[BOXES][ROWS][BOX];

    // Where the vector that starts at this column is.
    OW_DEVICE T* vector(int row, int column) { return &boxes[column / BOX][row][column % BOX ^ (row & 7) * VECTOR<T>]; }

#if OW_WARPGROUPS
    // The descriptor of the matrix from a row that is a multiple of 8, and a column that is one of 16. Its fields count
    // 16 bytes: the address, the step to the next box (unused where rows run along K), and that to the next eight rows.
    OW_DEVICE u64 describe(int row, int column) const {
        constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
        constexpr u32 BOX_STEP = sizeof boxes[0] / 16;
        u32 first = ptx::shared_address(this) % (1 << 18) / 16 | BOX_STEP << 16;
        u32 offset = column / BOX * BOX_STEP + (row * BOX + column % BOX) / VECTOR<T>;
        return (first + offset) | u64(SWIZZLE_PERIOD / 16) << 32 | SWIZZLE_128_BYTES;
    }
#endif
};

// Room for swizzled tiles, in shared memory that may start anywhere.
template <class Tiles>
struct Aligned {
    alignas(16) u8 bytes[sizeof(Tiles) + SWIZZLE_PERIOD];

#if OW_WARPGROUPS
    OW_DEVICE Tiles& operator*() { return *reinterpret_cast<Tiles*>(bytes + -ptx::shared_address(bytes) % SWIZZLE_PERIOD); }
#endif
};

#if OW_WARPGROUPS
// `ptx::pin` for every register of an array.
OW_DEVICE void pin(f32& value) { ptx::pin(value); }

template <class T>
OW_DEVICE void pin(Left<T, true>& left) {
    OW_UNROLL
    for (u32& word : left.words) ptx::pin(word);
}

template <class Element, int N>
OW_DEVICE void pin(Element (&elements)[N]) {
    OW_UNROLL
    for (Element& element : elements) pin(element);
}
#endif
