// The part of Ascend C that opwright's kernels use, with the names and the parameters of CANN's manual.
#pragma once

#include <cstring>

#include "model.h"

#define __aicore__
#define __global__
#define __gm__
#define KERNEL_TYPE_AIV_ONLY model::KernelType::VECTOR
#define KERNEL_TYPE_AIC_ONLY model::KernelType::CUBE
#define KERNEL_TYPE_MIX_AIC_1_2 model::KernelType::MIXED
#define KERNEL_TYPE_AICORE model::KernelType::AI_CORE
#define KERNEL_TASK_TYPE_DEFAULT(type) model::declare(type)
#define ASCEND_IS_AIC (model::is_cube_core())
#define ASCEND_IS_AIV (!model::is_cube_core())
#define OW_LAUNCH(entry, cores, stream, ...) model::launch(#entry, cores, stream, [=] { entry(__VA_ARGS__); })

struct half {
    uint16_t bits;
    explicit operator float() const { return model::widen(bits, model::Type::F16); }
};
// The scalar unit cannot convert it.
struct bfloat16_t {
    uint16_t bits;
};

enum pipe_t {
    PIPE_V = model::V,
    PIPE_M = model::M,
    PIPE_MTE2 = model::MTE2,
    PIPE_MTE3 = model::MTE3,
    PIPE_FIX = model::FIX,
    PIPE_ALL = model::PIPES
};

namespace AscendC {

template <class T> constexpr model::Type TYPE = T::is_no_dtype;
#define MODEL_TYPE(T, NAME) template <> inline constexpr model::Type TYPE<T> = model::Type::NAME
MODEL_TYPE(uint8_t, U8);
MODEL_TYPE(int16_t, I16);
MODEL_TYPE(uint16_t, U16);
MODEL_TYPE(int32_t, I32);
MODEL_TYPE(uint32_t, U32);
MODEL_TYPE(int64_t, I64);
MODEL_TYPE(uint64_t, U64);
MODEL_TYPE(half, F16);
MODEL_TYPE(bfloat16_t, BF16);
MODEL_TYPE(float, F32);

template <class T>
struct LocalTensor {
    model::Local at;

    LocalTensor() = default;
    explicit LocalTensor(model::Local place) : at{place.buffer, place.lease, place.offset, TYPE<T>} {}
    LocalTensor operator[](uint32_t index) const {
        return LocalTensor({at.buffer, at.lease, at.offset + index * sizeof(T)});
    }
    template <class U> LocalTensor<U> ReinterpretCast() const { return LocalTensor<U>(at); }
    T GetValue(uint32_t index) const { return *reinterpret_cast<T*>(model::scalar_local((*this)[index].at, false)); }
    void SetValue(uint32_t index, T value) const {
        std::memcpy(model::scalar_local((*this)[index].at, true), &value, sizeof value);
    }
};

template <class T>
struct GlobalTensor {
    uint64_t address = 0;

    void SetGlobalBuffer(T* buffer) { address = reinterpret_cast<uint64_t>(buffer); }
    T GetValue(uint64_t index) const {
        return *reinterpret_cast<T*>(model::scalar_global(address + index * sizeof(T), sizeof(T), false));
    }
    void SetValue(uint64_t index, T value) {
        std::memcpy(model::scalar_global(address + index * sizeof(T), sizeof(T), true), &value, sizeof value);
    }
};

// Buffers and queues.

using TPosition = model::Position;
enum class HardEvent { V_S = model::V * 8 + model::S, S_V = model::S * 8 + model::V };

template <TPosition FROM, TPosition TO, int32_t DEPTH>
struct TQueBind {
    int queue = -1;

    template <class T> LocalTensor<T> AllocTensor() { return LocalTensor<T>(model::allocate(queue)); }
    template <class T> void EnQue(const LocalTensor<T>& tensor) { model::enqueue(queue, tensor.at); }
    template <class T> LocalTensor<T> DeQue() { return LocalTensor<T>(model::dequeue(queue)); }
    template <class T> void FreeTensor(LocalTensor<T>& tensor) { model::release(queue, tensor.at); }
};

template <TPosition POSITION, int32_t DEPTH>
struct TQue : TQueBind<POSITION, POSITION, DEPTH> {};

template <TPosition POSITION>
struct TBuf {
    model::Local start;

    template <class T> LocalTensor<T> Get() { return LocalTensor<T>(start); }
};

struct TPipe {
    template <TPosition FROM, TPosition TO, int32_t DEPTH>
    void InitBuffer(TQueBind<FROM, TO, DEPTH>& que, uint8_t num, uint32_t len) {
        que.queue = model::make_queue(FROM, TO, DEPTH, num, len);
    }
    void InitBuffer(TBuf<TPosition::VECCALC>& buf, uint32_t len) { buf.start = model::make_scratch(len); }
    int8_t FetchEventID(HardEvent) { return 0; }
};

inline int64_t GetBlockIdx() { return model::core_index(); }
template <HardEvent EVENT> void SetFlag(int32_t) {
    model::set_flag(model::Pipe(int(EVENT) / 8), model::Pipe(int(EVENT) % 8));
}
template <HardEvent EVENT> void WaitFlag(int32_t) {
    model::wait_flag(model::Pipe(int(EVENT) / 8), model::Pipe(int(EVENT) % 8));
}
template <pipe_t PIPE> void PipeBarrier() { model::barrier(model::Pipe(PIPE)); }
template <uint8_t MODE, pipe_t PIPE> void CrossCoreSetFlag(uint16_t flag) {
    static_assert(MODE == 2 && PIPE != PIPE_ALL);
    model::set_cross_core_flag(model::Pipe(PIPE), flag);
}
template <uint8_t MODE> void CrossCoreWaitFlag(uint16_t flag) {
    static_assert(MODE == 2);
    model::wait_cross_core_flag(flag);
}

enum class CacheLine { ENTIRE_DATA_CACHE };
template <class T, CacheLine> void DataCacheCleanAndInvalid(const GlobalTensor<T>&) { model::flush_cache(); }

// Moves. A stride is the gap between rows: in blocks, but for a DataCopyPad's in global memory.

struct DataCopyParams {
    uint16_t blockCount, blockLen, srcStride, dstStride;
};
struct DataCopyExtParams {
    uint16_t blockCount;
    uint32_t blockLen, srcStride, dstStride, rsv;
};
template <class T>
struct DataCopyPadExtParams {
    bool isPad;
    uint8_t leftPadding, rightPadding;
    T paddingValue;
};

inline model::Rows padded_rows(const DataCopyExtParams& p, uint64_t local_gap, uint64_t global_gap) {
    return {p.blockCount, p.blockLen, ((p.blockLen + 31) / 32 + local_gap) * 32, p.blockLen + global_gap};
}
template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& p,
                 const DataCopyPadExtParams<T>& pad) {
    model::expect_modelled(!pad.isPad && !pad.leftPadding && !pad.rightPadding, "DataCopyPad");
    model::move(dst.at, src.address, padded_rows(p, p.dstStride, p.srcStride), true, true);
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& p) {
    model::move(src.at, dst.address, padded_rows(p, p.srcStride, p.dstStride), false, true);
}
template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count) {
    model::move(dst.at, src.address, {1, count * sizeof(T), 0, 0}, true, false);
}
template <class T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count) {
    model::move(src.at, dst.address, {1, count * sizeof(T), 0, 0}, false, false);
}
template <class T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& p) {
    uint64_t bytes = p.blockLen * 32;
    model::move(src.at, dst.address, {p.blockCount, bytes, bytes + p.srcStride * 32, bytes + p.dstStride * 32}, false,
                false);
}

// The vector unit.

#define MODEL_BINARY(Name, OP)                                                                             \
    template <class T>                                                                                     \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, int32_t count) { \
        model::compute(model::Op::OP, dst.at, a.at, b.at, 0, count);                                       \
    }
#define MODEL_SCALAR(Name, OP)                                                                   \
    template <class T>                                                                           \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& value, int32_t count) { \
        model::compute(model::Op::OP, dst.at, a.at, {}, value, count);                           \
    }
#define MODEL_UNARY(Name, OP)                                                      \
    template <class T>                                                             \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, int32_t count) { \
        model::compute(model::Op::OP, dst.at, a.at, {}, 0, count);                 \
    }
MODEL_BINARY(Add, ADD)
MODEL_BINARY(Sub, SUB)
MODEL_BINARY(Mul, MUL)
MODEL_BINARY(Div, DIV)
MODEL_BINARY(Max, MAX)
MODEL_SCALAR(Adds, ADD)
MODEL_SCALAR(Muls, MUL)
MODEL_SCALAR(Mins, MIN)
MODEL_SCALAR(Maxs, MAX)
MODEL_UNARY(Abs, ABS)
MODEL_UNARY(Exp, EXP)
MODEL_UNARY(Ln, LOG)
MODEL_UNARY(Sqrt, SQRT)

template <class T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int32_t count) {
    model::compute(model::Op::FILL, dst.at, {}, {}, value, count);
}

enum class RoundMode { CAST_NONE, CAST_RINT };
template <class T, class U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count) {
    model::cast(dst.at, src.at, mode == RoundMode::CAST_RINT, count);
}
template <class T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count) {
    model::gather(dst.at, src.at, offsets.at, base, count);
}
template <class T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& spare, int32_t count) {
    model::reduce(model::Op::ADD, dst.at, src.at, spare.at, count);
}
template <class T>
void ReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& spare, int32_t count,
               bool index) {
    model::expect_modelled(index, "ReduceMax");
    model::reduce(model::Op::MAX, dst.at, src.at, spare.at, count);
}

enum class CMPMODE { NE };
enum class SELMODE { VSEL_TENSOR_SCALAR_MODE };
inline void CompareScalar(const LocalTensor<uint8_t>& dst, const LocalTensor<float>& src, float mark, CMPMODE,
                          uint32_t count) {
    model::compare_unequal(dst.at, src.at, mark, count);
}
inline void Select(const LocalTensor<float>& dst, const LocalTensor<uint8_t>& bits, const LocalTensor<float>& src,
                   float otherwise, SELMODE, uint32_t count) {
    model::select(dst.at, bits.at, src.at, otherwise, count);
}

// Its forms that count repeats. Strides are in blocks.

struct BinaryRepeatParams {
    uint8_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;
};
struct BrcbRepeatParams {
    uint16_t dstBlkStride, dstRepStride;
};

inline void with_blocks(model::Op op, model::Local dst, model::Local a, model::Local b, uint64_t mask, uint8_t repeats,
                        const BinaryRepeatParams& p) {
    bool in_place = dst.buffer == a.buffer && dst.offset == a.offset && p.dstRepStride == p.src0RepStride;
    bool repeats_a_block = p.dstBlkStride == 1 && p.src0BlkStride == 1 && p.src1BlkStride == 0 && p.src1RepStride == 1;
    model::expect_modelled(mask == 64 && in_place && repeats_a_block, "arithmetic by repeats");
    model::compute_repeats(op, dst, b, repeats, p.dstRepStride);
}
#define MODEL_REPEATED(Name, OP)                                                                             \
    inline void Name(const LocalTensor<float>& dst, const LocalTensor<float>& a, const LocalTensor<float>& b, \
                     uint64_t mask, uint8_t repeats, const BinaryRepeatParams& p) {                          \
        with_blocks(model::Op::OP, dst.at, a.at, b.at, mask, repeats, p);                                    \
    }
#define MODEL_BLOCK_REDUCE(Name, OP)                                                                              \
    inline void Name(const LocalTensor<float>& dst, const LocalTensor<float>& src, int32_t repeats, int32_t mask, \
                     int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride) {                          \
        model::expect_modelled(mask == 64 && dstRepStride == 1 && srcBlkStride == 1, #Name);                      \
        model::reduce_blocks(model::Op::OP, dst.at, src.at, repeats, srcRepStride);                               \
    }
MODEL_REPEATED(Add, ADD)
MODEL_REPEATED(Sub, SUB)
MODEL_REPEATED(Mul, MUL)
MODEL_REPEATED(Div, DIV)
MODEL_BLOCK_REDUCE(BlockReduceMax, MAX)
MODEL_BLOCK_REDUCE(BlockReduceSum, ADD)

inline void Duplicate(const LocalTensor<float>& dst, float value, uint64_t mask[], uint8_t repeats,
                      uint16_t dstBlockStride, uint8_t dstRepeatStride) {
    model::expect_modelled(!mask[1] && dstBlockStride == 1, "Duplicate");
    model::fill_repeats(dst.at, value, mask[0], repeats, dstRepeatStride);
}
inline void Brcb(const LocalTensor<float>& dst, const LocalTensor<float>& src, uint8_t repeats,
                 const BrcbRepeatParams& p) {
    model::expect_modelled(p.dstBlkStride == 1 && p.dstRepStride == 8, "Brcb");
    model::broadcast_blocks(dst.at, src.at, repeats);
}

// The cube unit.

struct Nd2NzParams {
    uint16_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
    uint16_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};
struct LoadData2DParams {
    uint8_t repeatTimes = 0;
    uint16_t srcStride = 0;
    bool ifTranspose = false;
};
struct LoadData2dTransposeParams {
    uint8_t repeatTimes = 0;
    uint16_t srcStride = 0, dstGap = 0, dstFracGap = 0;
};
struct MmadParams {
    uint16_t m = 0, n = 0, k = 0;
    bool cmatrixInitVal = true;
};
struct FixpipeParamsV220 {
    uint16_t nSize = 0, mSize = 0, srcStride = 0;
    uint32_t dstStride = 0;
};
enum class BlockMode { BLOCK_MODE_NORMAL, BLOCK_MODE_MATRIX };
struct DataCopyEnhancedParams {
    BlockMode blockMode = BlockMode::BLOCK_MODE_NORMAL;
};

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& p) {
    model::expect_modelled(p.ndNum == 1 && p.dstNzNStride == 1, "DataCopy to NZ");
    model::load_nz(dst.at, src.address, p.nValue, p.dValue, p.srcDValue, p.dstNzC0Stride);
}
template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& p) {
    model::load_fractals(dst.at, src.at, p.repeatTimes, p.srcStride, p.ifTranspose);
}
inline void LoadDataWithTranspose(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                  const LoadData2dTransposeParams& p) {
    model::expect_modelled(p.srcStride == 1 && p.dstGap == 0, "LoadDataWithTranspose");
    model::load_squares(dst.at, src.at, p.repeatTimes, p.dstFracGap);
}
template <class T>
void Mmad(const LocalTensor<float>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter, const MmadParams& p) {
    model::multiply(dst.at, fm.at, filter.at, p.m, p.n, p.k, p.cmatrixInitVal);
}
inline void Fixpipe(const GlobalTensor<float>& dst, const LocalTensor<float>& src, const FixpipeParamsV220& p) {
    model::fixpipe(dst.address, src.at, p.mSize, p.nSize, p.srcStride, p.dstStride);
}
inline void DataCopy(const LocalTensor<float>& dst, const LocalTensor<float>& src, const DataCopyParams& p,
                     const DataCopyEnhancedParams& more) {
    model::expect_modelled(p.blockCount == 1 && more.blockMode == BlockMode::BLOCK_MODE_MATRIX, "DataCopy from L0C");
    model::sums_to_ub(dst.at, src.at, p.blockLen);
}

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
    static AscendC::TPipe pipe;
    return &pipe;
}
