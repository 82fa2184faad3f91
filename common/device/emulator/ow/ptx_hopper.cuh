// What the instructions of the real `ptx_hopper.cuh` do. `hopper.cpp` holds their state.
#pragma once

#include <ow/tensors.cuh>

#include "../hopper.h"

namespace ptx {

inline u32 shared_address(const void* pointer) { return emulator::shared_address(pointer); }

inline void publish_to_async_proxy() {}
inline void pin(f32&) {}
inline void pin(u32&) {}

using emulator::begin_products;
using emulator::commit_products;

template <int PENDING>
void await_products() {
    emulator::await_products(PENDING);
}

template <bool BF16, int N, bool ADDS>
void start_product(f32 (*sums)[4], u64 left, u64 right) {
    emulator::start_product({sums, nullptr, left, right, N, BF16, ADDS, false});
}

template <bool BF16, int N>
void start_transposed_product(f32 (*sums)[4], const u32 (&a)[4], u64 right) {
    emulator::start_product({sums, a, 0, right, N, BF16, true, true});
}

using emulator::arrive_at;
using emulator::await_phase;
using emulator::create_barrier;
using emulator::sync_at;

inline void arrive(u64& barrier) { emulator::arrive(barrier, 0); }
inline void arrive_expecting(u64& barrier, u32 bytes) { emulator::arrive(barrier, bytes); }

inline void copy_box(void* to, const TensorMap& map, const int (&at)[4], u64& barrier) {
    emulator::copy_box(to, *reinterpret_cast<const emulator::Map*>(&map), at, barrier);
}

template <int REGISTERS>
void lower_registers() {}

template <int REGISTERS>
void raise_registers() {}

}  // namespace ptx
