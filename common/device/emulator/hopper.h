// Hopper's asynchronous units, as the PTX manual describes them.
//
// A bulk copy spoils its destination when it starts, and lands only when its barrier is awaited. A product is worked
// out only when it is awaited, and it is an error if its factors have changed since it started.
#pragma once

#include "emulator.h"

namespace emulator {

// Shared memory does not start on a multiple of 1024, as nothing promises that it does.
constexpr uint32_t FIRST_SHARED_ADDRESS = 128;

inline uint32_t shared_address(const void* pointer) {
    return static_cast<const uint8_t*>(pointer) - shared_memory() + FIRST_SHARED_ADDRESS;
}

// One thread's part in a `wgmma`.
struct Product {
    float (*sums)[4];
    // The left factor's fragment, or else its descriptor.
    const uint32_t* registers;
    uint64_t left, right;
    int columns;
    bool is_bf16, adds, right_is_transposed;
};

void begin_products();
void start_product(const Product& product);
void commit_products();
void await_products(int pending);

void create_barrier(uint64_t& barrier, uint32_t arrivals);
void arrive(uint64_t& barrier, uint32_t expected_bytes);
void await_phase(uint64_t& barrier, uint32_t parity);
void copy_box(void* to, const Map& map, const int (&at)[4], uint64_t& barrier);

// Comes before the first block and after each. It is an error if anything is still under way.
void expect_idle();

}  // namespace emulator
