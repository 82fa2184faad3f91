// The vector unit, and moves between UB and global memory.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "state.h"

namespace model {
namespace {

template <class T>
T* operand(Local at, int64_t count, bool writes) {
    // The 950 does not promise that a count of zero does nothing.
    expect(count > 0, "parameter", "a vector instruction over no elements");
    return reinterpret_cast<T*>(touch(at, count * size_of(at.type), UB, BLOCK, writes));
}

// A source may be the destination itself, if `in_place`, or else must lie apart from it.
void expect_apart(Local to, Local from, int64_t count, bool in_place) {
    bool apart = to.buffer != from.buffer || to.offset + count * size_of(to.type) <= from.offset ||
                 from.offset + count * size_of(from.type) <= to.offset;
    expect(apart || (in_place && to.offset == from.offset), "parameter", "operands that overlap in part");
}

// Integers wrap around, and NaN passes through.
template <class T>
[[gnu::always_inline]] inline T apply(Op op, T a, T b) {
    using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, T>;
    switch (op) {
    case Op::ADD: return T(Wide(a) + b);
    case Op::SUB: return T(Wide(a) - b);
    case Op::MUL: return T(Wide(a) * b);
    case Op::DIV: return a / b;
    case Op::MIN: return b < a ? b : a;
    case Op::MAX: return b > a ? b : a;
    case Op::ABS: return std::abs(a);
    case Op::LOG: return std::log(a);
    case Op::SQRT: return std::sqrt(a);
    case Op::EXP: {
        // The 950 flushes a subnormal result.
        float power = std::exp(float(a));
        return std::fpclassify(power) == FP_SUBNORMAL && device().chip.architecture == 3510 ? 0 : power;
    }
    default: return b;
    }
}

// Hands the commonest operations over as constants, so that the compiler can vectorise a loop for each.
template <class Loop>
void with_constant(Op op, Loop loop) {
    switch (op) {
    case Op::ADD: return loop(std::integral_constant<Op, Op::ADD>());
    case Op::SUB: return loop(std::integral_constant<Op, Op::SUB>());
    case Op::MUL: return loop(std::integral_constant<Op, Op::MUL>());
    case Op::DIV: return loop(std::integral_constant<Op, Op::DIV>());
    case Op::MAX: return loop(std::integral_constant<Op, Op::MAX>());
    default: return loop(op);
    }
}

template <class T>
void compute_as(Op op, Local to, Local a, Local b, T scalar, int64_t count) {
    if (op == Op::FILL) return void(std::fill_n(operand<T>(to, count, true), count, scalar));
    const T* first = operand<T>(a, count, false);
    const T* second = b.buffer < 0 ? nullptr : operand<T>(b, count, false);
    T* out = operand<T>(to, count, true);
    with_constant(op, [=](auto op) {
        for (int64_t i = 0; i < count; i++) out[i] = apply(op, first[i], second ? second[i] : scalar);
    });
}

constexpr u32 REPEAT = 64, LANES = BLOCK / sizeof(float);

void begin_repeats(u32 repeats) {
    expect(repeats >= 1 && repeats <= 255, "parameter", "a vector instruction of no repeats, or of over 255");
    issue(V);
}

float* repeat_at(Local at, u32 repeat, u32 stride, bool writes) {
    at.offset += repeat * stride * BLOCK;
    return operand<float>(at, REPEAT, writes);
}

// Pairwise, as the hardware adds the lanes of one repeat.
float tree_sum(const float* values, int64_t count) {
    return count == 1 ? values[0] : tree_sum(values, count / 2) + tree_sum(values + count / 2, count - count / 2);
}

}  // namespace

u32 size_of(Type type) {
    constexpr u32 SIZES[] = {1, 2, 2, 4, 4, 8, 8, 2, 2, 4};
    return SIZES[int(type)];
}

float widen(uint16_t bits, Type type) {
    if (type == Type::BF16) return __builtin_bit_cast(float, u32(bits) << 16);
    u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? __builtin_bit_cast(float, (exponent + 112) << 23 | fraction << 13)
                                : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

// To nearest even.
uint16_t narrow(float value, Type type) {
    u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000;
    if (std::isnan(value)) return 0x7fff;
    if (type == Type::BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    float size = std::fabs(value);
    if (size >= 65520) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | u32(std::nearbyint(size * 0x1p24f));
    bits = (bits & 0x7fffffff) - (112 << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

void expect_modelled(bool holds, const char* call) {
    if (!holds) fault("parameter", std::string("a form of ") + call + " that the model does not have");
}

void move(Local local, u64 address, Rows rows, bool inward, bool padded) {
    expect(!padded || device().chip.is_recent(), "parameter", "DataCopyPad, which this chip lacks");
    expect(rows.count <= 4095 && rows.bytes < 1 << 21, "parameter", "a move of too many rows or bytes");
    expect(padded || (rows.bytes % BLOCK == 0 && address % size_of(local.type) == 0), "alignment",
           "a DataCopy that is not whole blocks");
    expect(inward || !has_dirty_lines(), "order", "a move to global memory while the scalar cache holds writes");
    issue(inward ? MTE2 : MTE3);
    u64 whole = (rows.bytes + BLOCK - 1) / BLOCK * BLOCK;
    for (u64 row = 0; row < rows.count; row++, local.offset += rows.local_stride, address += rows.global_stride) {
        u8 *near = touch(local, whole, UB, BLOCK, inward), *far = touch_global(address, rows.bytes, !inward);
        if (inward) std::memset(near, POISON, whole);
        std::memcpy(inward ? near : far, inward ? far : near, rows.bytes);
    }
}

void compute(Op op, Local to, Local a, Local b, double scalar, int64_t count) {
    issue(V);
    expect_apart(to, a, count, true), expect_apart(to, b, count, true);
    if (to.type == Type::F32) return compute_as<float>(op, to, a, b, scalar, count);
    expect_modelled(to.type != Type::F16, "arithmetic");
    bool is_whole = op != Op::DIV && op != Op::ABS && op != Op::EXP && op != Op::LOG && op != Op::SQRT;
    expect(is_whole && (to.type == Type::I16 || to.type == Type::I32), "dtype", "arithmetic on a type that has none");
    if (to.type == Type::I16) compute_as<int16_t>(op, to, a, b, scalar, count);
    else compute_as<int32_t>(op, to, a, b, scalar, count);
}

void cast(Local to, Local from, bool named_rint, int64_t count) {
    if (from.type == Type::U8) {
        expect(to.type == Type::F16 && !named_rint, "dtype", "a Cast of bytes to other than f16, or with a rounding");
        issue(V);
        expect_apart(to, from, count, false);
        const u8* in = operand<u8>(from, count, false);
        std::transform(in, in + count, operand<uint16_t>(to, count, true), [](u8 x) { return narrow(x, Type::F16); });
        return;
    }
    bool widens = to.type == Type::F32, recent = device().chip.is_recent();
    Type small = widens ? from.type : to.type;
    expect_modelled((widens || from.type == Type::F32) && (small == Type::F16 || small == Type::BF16), "Cast");
    expect(small == Type::F16 || recent, "dtype", "bf16, which this chip lacks");
    expect(widens                ? !named_rint
           : small == Type::BF16 ? named_rint
                                 : recent || !named_rint,
           "dtype", "a rounding that this Cast lacks");
    issue(V);
    expect_apart(to, from, count, false);
    u8 *in = operand<u8>(from, count, false), *out = operand<u8>(to, count, true);
    for (int64_t i = 0; i < count; i++) {
        if (widens) reinterpret_cast<float*>(out)[i] = widen(reinterpret_cast<uint16_t*>(in)[i], small);
        else reinterpret_cast<uint16_t*>(out)[i] = narrow(reinterpret_cast<float*>(in)[i], small);
    }
}

void gather(Local to, Local from, Local offsets, u32 base, int64_t count) {
    expect_modelled(to.type == Type::F32, "Gather");
    issue(V);
    expect_apart(to, from, count, false);
    const u32* places = operand<u32>(offsets, count, false);
    u64 last = 0;
    for (int64_t i = 0; i < count; i++) {
        expect((base + places[i]) % sizeof(float) == 0, "alignment", "a Gather from between two elements");
        last = std::max<u64>(last, (u64(base) + places[i]) / sizeof(float));
    }
    const float* in = operand<float>(from, last + 1, false);
    float* out = operand<float>(to, count, true);
    for (int64_t i = 0; i < count; i++) out[i] = in[(base + places[i]) / sizeof(float)];
}

void reduce(Op op, Local to, Local from, Local spare, int64_t count) {
    expect(from.type == Type::F32 || from.type == Type::F16, "dtype", "a reduction of a type that has none");
    expect_modelled(from.type == Type::F32, "a reduction");
    issue(V);
    const float* in = operand<float>(from, count, false);
    // Each round leaves a value, and for a maximum its index too, for each repeat of the last.
    int64_t results = op == Op::MAX ? 2 : 1, partials = 0, left = count;
    do partials += ((left = (left + REPEAT - 1) / REPEAT * results) + 7) / 8 * 8;
    while (left > results);
    std::memset(operand<float>(spare, partials, true), POISON, partials * sizeof(float));
    float* out = operand<float>(to, results, true);
    if (op == Op::ADD) {
        float sum = 0;
        for (int64_t start = 0; start < count; start += REPEAT)
            sum += tree_sum(in + start, std::min<int64_t>(REPEAT, count - start));
        out[0] = sum;
        return;
    }
    // The manual does not say where NaN ranks. First is the worst that it could do.
    u32 best = 0;
    for (u32 i = 1; i < count; i++) {
        if (in[i] > in[best] || std::isnan(in[i])) best = i;
    }
    out[0] = in[best], out[1] = __builtin_bit_cast(float, best);
}

void compare_unequal(Local bits, Local from, float mark, int64_t count) {
    expect(count % REPEAT == 0, "alignment", "a CompareScalar that is not whole repeats");
    issue(V);
    const float* in = operand<float>(from, count, false);
    u8* out = operand<u8>(bits, count / 8, true);
    std::memset(out, 0, count / 8);
    for (int64_t i = 0; i < count; i++) out[i / 8] |= (in[i] != mark) << i % 8;
}

void select(Local to, Local bits, Local from, float otherwise, int64_t count) {
    issue(V);
    expect_apart(to, from, count, true);
    const u8* kept = operand<u8>(bits, (count + 7) / 8, false);
    const float* in = operand<float>(from, count, false);
    float* out = operand<float>(to, count, true);
    for (int64_t i = 0; i < count; i++) out[i] = kept[i / 8] >> i % 8 & 1 ? in[i] : otherwise;
}

void fill_repeats(Local to, float value, u64 lanes, u32 repeats, u32 stride) {
    expect(lanes, "parameter", "a mask of no lanes");
    begin_repeats(repeats);
    for (u32 repeat = 0; repeat < repeats; repeat++) {
        float* out = repeat_at(to, repeat, stride, true);
        for (u32 lane = 0; lane < REPEAT; lane++) out[lane] = lanes >> lane & 1 ? value : out[lane];
    }
}

void compute_repeats(Op op, Local x, Local blocks, u32 repeats, u32 stride) {
    begin_repeats(repeats);
    const float* second = operand<float>(blocks, repeats * LANES, false);
    for (u32 repeat = 0; repeat < repeats; repeat++, second += LANES) {
        float* out = repeat_at(x, repeat, stride, true);
        with_constant(op, [=](auto op) {
            for (float* x = out; x < out + REPEAT; x += LANES) {
                for (u32 lane = 0; lane < LANES; lane++) x[lane] = apply(op, x[lane], second[lane]);
            }
        });
    }
}

void reduce_blocks(Op op, Local to, Local from, u32 repeats, u32 stride) {
    begin_repeats(repeats);
    float* out = operand<float>(to, repeats * LANES, true);
    for (u32 repeat = 0; repeat < repeats; repeat++) {
        const float* in = repeat_at(from, repeat, stride, false);
        for (const float* x = in; x < in + REPEAT; x += LANES) {
            auto four = [op](const float* y) { return apply(op, apply(op, y[0], y[1]), apply(op, y[2], y[3])); };
            *out++ = apply(op, four(x), four(x + 4));
        }
    }
}

void broadcast_blocks(Local to, Local from, u32 repeats) {
    begin_repeats(repeats);
    const float* in = operand<float>(from, repeats * LANES, false);
    float* out = operand<float>(to, repeats * REPEAT, true);
    for (u32 i = 0; i < repeats * REPEAT; i++) out[i] = in[i / LANES];
}

}  // namespace model
