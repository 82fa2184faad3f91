// The inline PTX that only Hopper has: products by four warps, bulk copies, and the barriers that go with them.
// The emulator has a file of the same name, which does the same in C++.
#pragma once

#include <ow/tensors.cuh>

namespace ptx {

// Shows what this thread has written to shared memory to the products and bulk copies that follow the next barrier.
OW_DEVICE void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products start in batches. Each begins after the last write to the registers that it reads.
OW_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OW_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
OW_DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of this register across the begin or the wait beside it.
OW_DEVICE void pin(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
OW_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define OW_4_SUMS(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define OW_16_SUMS(j) OW_4_SUMS(j), OW_4_SUMS(j + 1), OW_4_SUMS(j + 2), OW_4_SUMS(j + 3)
#define OW_SUMS_64 OW_16_SUMS(0), OW_16_SUMS(4)
#define OW_SUMS_128 OW_SUMS_64, OW_16_SUMS(8), OW_16_SUMS(12)
#define OW_NAMES_64 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OW_NAMES_128 OW_NAMES_64 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OW_WGMMA_OF(type, n, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" OW_NAMES_##n "}, " operands ";" : OW_SUMS_##n : __VA_ARGS__)
#define OW_WGMMA(...) \
    if constexpr (BF16) OW_WGMMA_OF("bf16", __VA_ARGS__); \
    else OW_WGMMA_OF("f16", __VA_ARGS__)

// Starts to multiply 64 x 16 by 16 x N, into N / 8 blocks of `sums` or, if it ADDS, onto them. Warp w of the four gets
// rows 16w on, laid out as by `multiply_add`. Both factors are descriptors, of rows that run along K.
template <bool BF16, int N, bool ADDS>
OW_DEVICE void start_product(f32 (*sums)[4], u64 left, u64 right) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) {
        OW_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)));
    } else {
        OW_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int(ADDS)));
    }
}

// The same onto `sums`, with the left factor in registers as for `multiply_add`, and rows of the right that run along N.
template <bool BF16, int N>
OW_DEVICE void start_transposed_product(f32 (*sums)[4], const u32 (&a)[4], u64 right) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) {
        OW_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(right));
    } else {
        OW_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(right));
    }
}

// An mbarrier, in shared memory. A phase ends when `arrivals` threads have arrived and all the expected bytes have too.
OW_DEVICE void create_barrier(u64& barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

OW_DEVICE void arrive(u64& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

OW_DEVICE void arrive_expecting(u64& barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, a wait for parity 1 returns at once.
OW_DEVICE void await_phase(u64& barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
        :
        : "r"(shared_address(&barrier)), "r"(parity)
        : "memory");
}

// Starts to copy the box whose corner is `at`, innermost axis first. Its bytes count towards the barrier's phase.
OW_DEVICE void copy_box(void* to, const TensorMap& map, const int (&at)[4], u64& barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(shared_address(&barrier))
                 : "memory");
}

// The barrier numbered 1 to 15 opens when `threads` have come, of which those that only arrive do not wait.
OW_DEVICE void sync_at(u32 number, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
OW_DEVICE void arrive_at(u32 number, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }

// A warpgroup gives registers back to its block, or takes them, until each thread has so many.
template <int REGISTERS>
OW_DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
OW_DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

}  // namespace ptx
