// Products of small matrices by one team: on a tensor core, or by plain multiply-adds for f32 and where
// there is no PTX. Both forms leave the sums in the same lanes, so kernels need not know which they have.
#pragma once

#include <ow/threads.cuh>

template <class T>
constexpr bool ON_TENSOR_CORES = OW_PTX && sizeof(T) == 2;

// A lane's share of 16 x 8 sums: element e is at row `sum_row(e)` and column `sum_column(e)`.
using Sums = f32[4];
OW_DEVICE int sum_row(int element) { return lane() / 4 + element / 2 * 8; }
OW_DEVICE int sum_column(int element) { return lane() % 4 * 2 + element % 2; }

// A matrix in shared memory. Each row is a vector longer than it need be, so that eight rows start in
// eight different banks.
template <class T, int ROWS, int COLUMNS>
struct alignas(16) Tile {
    static constexpr int PITCH = COLUMNS + VECTOR<T>;
    T rows[ROWS][PITCH];
};

// Starts to fill one vector of a tile: with an aligned one if `present`, else with zeros.
template <class T>
OW_DEVICE void fetch(T* to, const T* from, bool present) {
#if OW_PTX
    ptx::copy_async(to, from, present);
#else
    *reinterpret_cast<Pack<T>*>(to) = present ? *reinterpret_cast<const Pack<T>*>(from) : Pack<T>{};
#endif
}

// Ends a batch of this thread's fetches.
OW_DEVICE void commit_fetches() {
#if OW_PTX
    ptx::commit_copies();
#endif
}

// Waits until all but the last PENDING batches of every thread have arrived.
template <int PENDING>
OW_DEVICE void await_fetches() {
#if OW_PTX
    ptx::await_copies<PENDING>();
#endif
    __syncthreads();
}

// The 16 x 16 factors of a product. A `Right` lies in shared memory as N x K, or as K x N if TRANSPOSED.
template <class T, bool = ON_TENSOR_CORES<T>>
struct Left;
template <class T, int PITCH, bool TRANSPOSED = false, bool = ON_TENSOR_CORES<T>>
struct Right;

#if OW_PTX
template <class T>
struct Left<T, true> {
    u32 words[4];

    template <int PITCH>
    OW_DEVICE void load(const T* corner) {
        ptx::load_matrices<false>(words, corner + lane() % 16 * PITCH + lane() / 16 * 8);
    }

    // Rounds two blocks of sums, side by side. No element changes lanes.
    OW_DEVICE void take(const Sums& low, const Sums& high) {
        words[0] = narrow_pair<T>(low[0], low[1]), words[1] = narrow_pair<T>(low[2], low[3]);
        words[2] = narrow_pair<T>(high[0], high[1]), words[3] = narrow_pair<T>(high[2], high[3]);
    }
};

template <class T, int PITCH, bool TRANSPOSED>
struct Right<T, PITCH, TRANSPOSED, true> {
    u32 words[4];

    OW_DEVICE explicit Right(const T* corner) {
        int row = TRANSPOSED ? lane() % 16 : lane() % 8 + lane() / 16 * 8;
        int column = TRANSPOSED ? lane() / 16 * 8 : lane() / 8 % 2 * 8;
        ptx::load_matrices<TRANSPOSED>(words, corner + row * PITCH + column);
    }

    // Adds `left` times this to the sums of the first eight columns and of the last.
    OW_DEVICE void multiply(const Left<T>& left, Sums& low, Sums& high) const {
        ptx::multiply_add<SAME<T, bf16>>(low, left.words, words[0], words[1]);
        ptx::multiply_add<SAME<T, bf16>>(high, left.words, words[2], words[3]);
    }
};
#endif

template <class T>
struct Left<T, false> {
    // The whole of the two rows that this lane has sums of.
    f32 rows[2][16];

    template <int PITCH>
    OW_DEVICE void load(const T* corner) {
        OW_UNROLL
        for (int i = 0; i < 32; i += VECTOR<T>) {
            auto pack = *reinterpret_cast<const Pack<T>*>(corner + sum_row(i / 16 * 2) * PITCH + i % 16);
            OW_UNROLL
            for (int j = 0; j < VECTOR<T>; j++) rows[i / 16][i % 16 + j] = pack[j];
        }
    }

    OW_DEVICE void take(const Sums& low, const Sums& high) {
        OW_UNROLL
        for (int i = 0; i < 32; i++) {
            int half = i / 16, k = i % 16;
            rows[half][k] = from_lane((k < 8 ? low : high)[half * 2 + k % 2], lane() / 4 * 4 + k % 8 / 2);
        }
    }
};

template <class T, int PITCH, bool TRANSPOSED>
struct Right<T, PITCH, TRANSPOSED, false> {
    const T* corner;

    OW_DEVICE explicit Right(const T* corner) : corner(corner) {}

    OW_DEVICE void multiply(const Left<T>& left, Sums& low, Sums& high) const {
        multiply_eight(left, 0, low);
        multiply_eight(left, 8, high);
    }

    OW_DEVICE void multiply_eight(const Left<T>& left, int first, Sums& sums) const {
        // Each load is of neighbours: a vector of k for one column, or both columns for one k.
        constexpr int RUN = TRANSPOSED ? 2 : VECTOR<T>;
        OW_UNROLL
        for (int i = 0; i < 32; i += RUN) {
            int column = first + sum_column(0);
            int offset = TRANSPOSED ? i / 2 * PITCH + column : (column + i / 16) * PITCH + i % 16;
            auto pack = *reinterpret_cast<const Pack<T, RUN>*>(corner + offset);
            OW_UNROLL
            for (int j = 0; j < RUN; j++) {
                int k = TRANSPOSED ? i / 2 : i % 16 + j, side = TRANSPOSED ? j : i / 16;
                sums[side] = fmaf(left.rows[0][k], pack[j], sums[side]);
                sums[side + 2] = fmaf(left.rows[1][k], pack[j], sums[side + 2]);
            }
        }
    }
};
