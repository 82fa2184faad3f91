// One tile of a product on a cube core, into f32 sums in global memory.
//
// A matrix that is consecutive along K becomes NZ on its way into L1, and the NZ of a right matrix is already the ZN
// that L0B wants. Every stage has two buffers, so all four pipes work at once.
#pragma once

#include <tensors.h>

namespace ow {

// Which way the rows of the right matrix run: along K, as a weight's do, or along N.
enum class Along { K, N };

// A matrix whose rows are those of a tensor, from `first` on. Any type with these members can be a right matrix.
struct Consecutive {
    const Rows& tensor;
    u64 first;

    // Where in the tensor one of its rows is, and how many of `most` follow each other there.
    OW_CORE u64 row(u64 index) const { return first + index; }
    OW_CORE u32 run(u64, u32 most) const { return most; }
};

template <class T>
class Cube {
public:
    // `depth` is how much of K is in L1 at once, and `step` how much of that in L0.
    OW_CORE Cube(ac::TPipe& pipe, const Buffers& buffers, u32 depth, u32 step)
        : most_depth(depth), step(step), out(pipe, buffers) {
        pipe.InitBuffer(left_l1, 2, buffers.left_l1);
        pipe.InitBuffer(right_l1, 2, buffers.right_l1);
        pipe.InitBuffer(left, 2, buffers.left);
        pipe.InitBuffer(right, 2, buffers.right);
        pipe.InitBuffer(sums, 2, buffers.sums);
    }

    // The tile has rows of `x` and columns of `y`. Its sums start at `address`, in rows that are `stride` elements
    // apart and padded to whole fractals.
    template <Along ALONG, class Right>
    OW_CORE void multiply(const Rows& x, const Right& y, const Tile& tile, u64 inner, u64 address, u32 stride) {
        u32 columns = tile.columns, down = div_ceil(tile.rows, FRACTAL), across = div_ceil(columns, FRACTAL);
        auto c = sums.template AllocTensor<f32>();
        for (u64 start = 0; start < inner; start += most_depth) {
            u32 depth = least<u64>(most_depth, inner - start);
            auto a = left_l1.template AllocTensor<T>(), b = right_l1.template AllocTensor<T>();
            to_l1(a, down, Consecutive{x, 0}, {tile.row, start, tile.rows, depth});
            // One row would put the cube unit in a mode with another layout, so it is multiplied twice.
            if (tile.rows == 1) to_l1(a[C0], down, Consecutive{x, 0}, {tile.row, start, 1, depth});
            if constexpr (ALONG == Along::K) {
                to_l1(b, across, y, {tile.column, start, columns, depth});
            } else {
                for (u32 k = 0; k < depth; k += FRACTAL) {
                    to_l1(b[k * across * FRACTAL], 1, y, {start + k, tile.column, least(FRACTAL, depth - k), columns});
                }
            }
            left_l1.EnQue(a);
            right_l1.EnQue(b);

            a = left_l1.template DeQue<T>(), b = right_l1.template DeQue<T>();
            for (u32 k = 0; k < depth; k += step) {
                ac::MmadParams params;
                params.m = greatest(tile.rows, 2u);
                params.n = columns;
                params.k = least(step, depth - k);
                params.cmatrixInitVal = start + k == 0;
                accumulate<ALONG>(c, a[k * down * FRACTAL], b[k * across * FRACTAL], params);
            }
            left_l1.FreeTensor(a);
            right_l1.FreeTensor(b);
        }
        sums.EnQue(c);
        c = sums.template DeQue<f32>();
        out.store(address, stride, c, tile.rows, across * FRACTAL);
        sums.FreeTensor(c);
    }

private:
    // Elements in a row of a fractal.
    static constexpr u32 C0 = BLOCK / sizeof(T);

    // The matrix in L1 is `down` fractals high. An instruction's stride has 16 bits; other rows go one at a time.
    template <class Matrix>
    static OW_CORE void to_l1(const ac::LocalTensor<T>& to, u32 down, const Matrix& from, const Tile& tile) {
        i64 stride = from.tensor.strides[0] / i64(sizeof(T));
        bool even = stride >= i64(tile.columns) && stride <= 0xffff;
        ac::Nd2NzParams params;
        params.ndNum = 1;
        params.dValue = tile.columns;
        params.srcNdMatrixStride = 0;
        params.srcDValue = even ? stride : tile.columns;
        params.dstNzC0Stride = down * FRACTAL;
        params.dstNzNStride = 1;
        params.dstNzMatrixStride = 0;
        for (u32 done = 0; done < tile.rows; done += params.nValue) {
            u64 row = from.row(tile.row + done);
            params.nValue = even ? run_of(from.tensor, row, from.run(tile.row + done, tile.rows - done)) : 1;
            ac::DataCopy(to[done * C0], global<T>(address_of(from.tensor, row, tile.column)), params);
        }
    }

    template <Along ALONG>
    OW_CORE void accumulate(const ac::LocalTensor<f32>& c, const ac::LocalTensor<T>& a_l1,
                            const ac::LocalTensor<T>& b_l1, const ac::MmadParams& params) {
        u32 deep = div_ceil<u32>(params.k, C0), across = div_ceil<u32>(params.n, FRACTAL);
        auto a = left.template AllocTensor<T>(), b = right.template AllocTensor<T>();
        load_left(a, a_l1, div_ceil<u32>(params.m, FRACTAL), deep);
        if constexpr (ALONG == Along::K) load_fractals(b, b_l1, across * deep, 1);
        else load_transposed(b, b_l1, div_ceil<u32>(params.k, FRACTAL), across);
        left.EnQue(a);
        right.EnQue(b);
        a = left.template DeQue<T>(), b = right.template DeQue<T>();
        ac::Mmad(c, a, b, params);
        // From ten fractals of sums on, the unit keeps its own accumulations in order.
        if (params.m / FRACTAL * (params.n / FRACTAL) < 10) ac::PipeBarrier<PIPE_M>();
        left.FreeTensor(a);
        right.FreeTensor(b);
    }

    const u32 most_depth, step;
    SumsOut out;
    ac::TQue<ac::TPosition::A1, 1> left_l1;
    ac::TQue<ac::TPosition::B1, 1> right_l1;
    ac::TQue<ac::TPosition::A2, 1> left;
    ac::TQue<ac::TPosition::B2, 1> right;
    ac::TQue<ac::TPosition::CO1, 1> sums;
};

}  // namespace ow
