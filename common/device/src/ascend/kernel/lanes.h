// Arithmetic on a run of elements in UB. Each step waits for the last, as the vector pipe does not by itself.
#pragma once

#include "base.h"

namespace ow {

template <class T>
struct Lanes {
    ac::LocalTensor<T> at;
    i32 count;

    // `start` must be on a block.
    OW_CORE Lanes part(u32 start, u32 length) const { return {at[start], i32(length)}; }

    OW_CORE void fill(T value) const { ac::Duplicate(at, value, count), done(); }
    OW_CORE void operator+=(const Lanes& other) const { ac::Add(at, at, other.at, count), done(); }
    OW_CORE void operator-=(const Lanes& other) const { ac::Sub(at, at, other.at, count), done(); }
    OW_CORE void operator*=(const Lanes& other) const { ac::Mul(at, at, other.at, count), done(); }
    OW_CORE void operator/=(const Lanes& other) const { ac::Div(at, at, other.at, count), done(); }
    OW_CORE void operator+=(T value) const { set_sum(*this, value); }
    OW_CORE void operator*=(T value) const { set_product(*this, value); }
    OW_CORE void exp() const { ac::Exp(at, at, count), done(); }
    OW_CORE void log() const { ac::Ln(at, at, count), done(); }
    OW_CORE void sqrt() const { ac::Sqrt(at, at, count), done(); }

    OW_CORE void set_sum(const Lanes& x, T value) const { ac::Adds(at, x.at, value, count), done(); }
    OW_CORE void set_product(const Lanes& x, T value) const { ac::Muls(at, x.at, value, count), done(); }
    OW_CORE void set_product(const Lanes& x, const Lanes& y) const { ac::Mul(at, x.at, y.at, count), done(); }
    OW_CORE void set_least(const Lanes& x, T value) const { ac::Mins(at, x.at, value, count), done(); }
    OW_CORE void set_greatest(const Lanes& x, T value) const { ac::Maxs(at, x.at, value, count), done(); }
    OW_CORE void set_greatest(const Lanes& x, const Lanes& y) const { ac::Max(at, x.at, y.at, count), done(); }
    OW_CORE void set_difference(const Lanes& x, const Lanes& y) const { ac::Sub(at, x.at, y.at, count), done(); }
    OW_CORE void set_magnitude(const Lanes& x) const { ac::Abs(at, x.at, count), done(); }

    // Rounds to nearest even, where it rounds at all.
    template <class From>
    OW_CORE void set(const ac::LocalTensor<From>& from) const {
        if constexpr (SAME<T, From>) {
            ac::Muls(at, from, T(1), count);
        } else {
            // The 310P narrows to f16 only under the name CAST_NONE, and bf16 is narrowed to only under CAST_RINT.
            ac::Cast(at, from, SAME<T, f32> || SAME<T, half> ? ac::RoundMode::CAST_NONE : ac::RoundMode::CAST_RINT,
                     count);
        }
        done();
    }

    // Each element comes from `x`, at an offset in bytes.
    OW_CORE void gather(const Lanes& x, const Lanes<i32>& offsets) const {
        ac::Gather(at, x.at, offsets.at.template ReinterpretCast<u32>(), 0, count), done();
    }

    // Stores `value` wherever `x` equals `mark`, whatever was there. The count must be whole repeats of 256 bytes.
    OW_CORE void fill_where(const Lanes& x, T mark, T value, const Lanes& spare) const {
        auto kept = spare.at.template ReinterpretCast<u8>();
        ac::CompareScalar(kept, x.at, mark, ac::CMPMODE::NE, count), done();
        ac::Select(at, kept, at, value, ac::SELMODE::VSEL_TENSOR_SCALAR_MODE, count), done();
    }

    // These write the start of `to`. `spare` takes partial results: two for each 64 lanes, and a few blocks.
    OW_CORE void sum_into(const Lanes& to, const Lanes& spare) const {
        ac::ReduceSum(to.at, at, spare.at, count), done();
    }
    // The greatest element, and then the bits of the first index that has it.
    OW_CORE void best_into(const Lanes& to, const Lanes& spare) const {
        ac::ReduceMax(to.at, at, spare.at, count, true), done();
    }

private:
    static OW_CORE void done() { ac::PipeBarrier<PIPE_V>(); }
};

using Floats = Lanes<f32>;

// Around a stretch in which the scalar unit reads or writes UB.
OW_CORE void begin_scalar() { wait<ac::HardEvent::V_S>(); }
// A flag is one bit, and the scalar unit runs ahead. If it raised this one again before the vector pipe had
// lowered it, that pipe's second wait would never end. So it stays until the first has been seen.
OW_CORE void end_scalar() { wait<ac::HardEvent::S_V>(), wait<ac::HardEvent::V_S>(); }

// A number that the scalar unit has loaded, once the vector unit may use it.
template <class T>
OW_CORE T loaded(T value) { return end_scalar(), value; }

// 1 / (1 + e^-x), in a form whose powers cannot overflow.
OW_CORE void sigmoid(const Floats& x, const Floats& spare) {
    spare.set_magnitude(x);
    spare *= -1.0f;
    spare.exp();
    spare += 1.0f;
    x.set_least(x, 0.0f);
    x.exp();
    x /= spare;
}

}  // namespace ow
