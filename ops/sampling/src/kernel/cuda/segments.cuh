// A row of logits as both kernels see it: segments of keys, and the summary of each.
#pragma once

#include <ow/any_float.cuh>
#include <ow/launch.cuh>

#include <sampling.h>

// A *key* is an integer that is ordered as its logit is. Both zeros have one key, NaN has that of +inf, and the low
// bits that a 16-bit type lacks are zero.
constexpr u32 ZERO_KEY = 0x80000000;
constexpr u32 INFINITE_BITS = 0x7f800000;
constexpr u32 MASKED_KEY = ZERO_KEY - INFINITE_BITS, INVALID_KEY = ZERO_KEY + INFINITE_BITS;

OW_DEVICE u32 key_of(f32 logit) {
    u32 magnitude = __float_as_uint(fabsf(logit));
    return logit < 0 ? ZERO_KEY - magnitude : ZERO_KEY + least(magnitude, INFINITE_BITS);
}

OW_DEVICE f32 logit_of(u32 key) { return key < ZERO_KEY ? -__uint_as_float(ZERO_KEY - key) : __uint_as_float(key - ZERO_KEY); }

// A token's *weight*: its probability over that of the token with the key `top`. Both must be finite.
OW_DEVICE f32 weight_of(const SampleParams& p, u32 key, u32 top) {
    return power_of_two(fmaf(logit_of(key), p.prescale, -logit_of(top) * p.prescale) * p.factor * p.postscale);
}

// A lane's consecutive tokens of a segment. Those past the end of the row are masked.
struct Tokens {
    static constexpr int COUNT = SEGMENT / LANES;
    u32 first_id;
    u32 keys[COUNT];

    OW_DEVICE Tokens(const SampleParams& p, const u8* logits, u32 segment) : first_id(segment * SEGMENT + lane() * COUNT) {
        i32 count = i32(p.vocabulary) - i32(first_id);
        f32 values[COUNT];
        auto loaded = AnyPack<COUNT>::load(logits + first_id * p.logits.step, p.logits.dtype, p.logits.step, count);
        loaded.widen_to(values, p.logits.dtype);
        OW_UNROLL
        for (int i = 0; i < COUNT; i++) keys[i] = i < count ? key_of(values[i]) : MASKED_KEY;
    }
};

// The first of the greatest among some tokens.
struct Best {
    u32 key, id;

    // Tokens must come in the order of their ids.
    OW_DEVICE void include(Best later) {
        if (later.key > key) *this = later;
    }

    OW_DEVICE Best over_lanes() const {
        u32 top = max_over_lanes(key);
        return {top, ~max_over_lanes(key == top ? ~id : 0)};
    }
};

struct Summary {
    Best best;
    // The sum of the weights, relative to the segment's own best. It is zero if the call has no use for it.
    f32 mass;
};
static_assert(sizeof(Summary) == SUMMARY_WORDS * sizeof(u32));
