// A scan's state in registers, and the rows that multiply it.
//
// One axis of a head's state has the output's features, which do not depend on each other. The other, its *depth*, is
// summed over. A *group* of 16 lanes holds 4 features, and its lanes take vectors of 4 along the depth in turn.
#pragma once

#include <ow/threads.cuh>

#include "strided.cuh"

constexpr int GROUP_LANES = 16;
constexpr int GROUPS = SCAN_THREADS / GROUP_LANES;
// Floats in a vector, and features of a group.
constexpr int QUAD = 4;
static_assert(GROUPS * QUAD == SCAN_FEATURES && GROUP_LANES * QUAD == SCAN_DEPTH);

using Quad = Pack<f32, QUAD>;

OW_DEVICE int group() { return threadIdx.x / GROUP_LANES; }
OW_DEVICE int group_lane() { return threadIdx.x % GROUP_LANES; }

// The depth of one of the elements that this lane has.
OW_DEVICE i32 depth_of(int element) { return (element / QUAD * GROUP_LANES + group_lane()) * QUAD + element % QUAD; }

// A lane's N elements of one token's `[T, heads, depth]`, on their way from memory. Past the depth they are zero.
template <int N>
struct LoadedRow {
    AnyPack<QUAD> vectors[N / QUAD];

    OW_DEVICE void load(const Strided& tensor, u32 token, u32 head, i32 depth) {
        OW_UNROLL
        for (int i = 0; i < N; i += QUAD) {
            const u8* from = address(tensor, token, head, depth_of(i));
            vectors[i / QUAD] = AnyPack<QUAD>::load(from, tensor.dtype, tensor.strides[2], depth - depth_of(i));
        }
    }

    OW_DEVICE void widen_to(f32 (&values)[N], u32 dtype) const {
        OW_UNROLL
        for (int i = 0; i < N; i += QUAD) {
            f32 vector[QUAD];
            vectors[i / QUAD].widen_to(vector, dtype);
            OW_UNROLL
            for (int j = 0; j < QUAD; j++) values[i + j] = vector[j];
        }
    }
};

// The same row in shared memory. One group writes it, and all read it.
template <int N>
struct SharedRow {
    Quad vectors[N / QUAD][GROUP_LANES];

    template <class Value>
    OW_DEVICE void write(Value value) {
        OW_UNROLL
        for (int i = 0; i < N; i += QUAD) vectors[i / QUAD][group_lane()] = Quad::of([&](int j) { return value(i + j); });
    }

    OW_DEVICE void read(f32 (&values)[N]) const {
        OW_UNROLL
        for (int i = 0; i < N; i += QUAD) {
            Quad vector = vectors[i / QUAD][group_lane()];
            OW_UNROLL
            for (int j = 0; j < QUAD; j++) values[i + j] = vector[j];
        }
    }
};

// A lane's N elements for each of its group's features. In memory the features are a head's rows or its columns.
template <int N, bool FEATURES_ARE_ROWS>
struct State {
    f32 elements[QUAD][N];

    // Replaces each element with `update(feature, i, element)`.
    template <class Update>
    OW_DEVICE void update(Update update) {
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            OW_UNROLL
            for (int feature = 0; feature < QUAD; feature++) elements[feature][i] = update(feature, i, elements[feature][i]);
        }
    }

    // This lane's share of each feature's product with a row.
    OW_DEVICE Quad times(const f32 (&row)[N]) const {
        return Quad::of([&](int feature) {
            f32 sum = 0;
            OW_UNROLL
            for (int i = 0; i < N; i++) sum = fmaf(elements[feature][i], row[i], sum);
            return sum;
        });
    }

    OW_DEVICE void load(const ScanParams& p, i32 slot, u32 head, i32 first_feature) {
        each_vector(p, slot, head, first_feature, [&](const u8* from, i32 count, auto element) {
            auto vector = AnyPack<QUAD>::load(from, F32, p.states.strides[3], count);
            OW_UNROLL
            for (int j = 0; j < QUAD; j++) element(j) = __uint_as_float(vector.words[j]);
        });
    }

    OW_DEVICE void store(const ScanParams& p, i32 slot, u32 head, i32 first_feature) {
        each_vector(p, slot, head, first_feature, [&](u8* to, i32 count, auto element) {
            AnyPack<QUAD> vector;
            OW_UNROLL
            for (int j = 0; j < QUAD; j++) vector.words[j] = __float_as_uint(element(j));
            vector.store(to, F32, p.states.strides[3], count);
        });
    }

private:
    // Calls `visit(address, count, element)` for each vector along a row in memory, of which `count` elements exist.
    template <class Visit>
    OW_DEVICE void each_vector(const ScanParams& p, i32 slot, u32 head, i32 first_feature, Visit visit) {
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            if constexpr (FEATURES_ARE_ROWS) {
                int feature = i % QUAD;
                int first = i - feature;
                i32 count = first_feature + feature < p.features ? p.depth - depth_of(first) : 0;
                visit(address(p.states, slot, head, first_feature + feature, depth_of(first)), count,
                      [&](int j) -> f32& { return elements[feature][first + j]; });
            } else {
                i32 count = depth_of(i) < p.depth ? p.features - first_feature : 0;
                visit(address(p.states, slot, head, depth_of(i), first_feature), count,
                      [&](int j) -> f32& { return elements[j][i]; });
            }
        }
    }
};
