// The state behind `hopper.h`. Like `emulator.cpp` it is never instrumented, and shows the sanitizer only what the
// hardware would read and write.
#include "hopper.h"

#include <algorithm>
#include <iterator>

namespace emulator {
namespace {

constexpr int WARPGROUP = 128, ROW_BYTES = 128, K = 16;

// The sanitizer sees calls through these pointers.
void* (*volatile const seen_copy)(void*, const void*, size_t) = memcpy;
void* (*volatile const seen_fill)(void*, int, size_t) = memset;

// The swizzle is of addresses: bits 7 to 9 flip bits 4 to 6.
uint8_t* swizzled(uint32_t address) { return shared_memory() + (address ^ (address >> 3 & 0x70)) - FIRST_SHARED_ADDRESS; }

// The eight elements of a factor from (index, k) on: along K or, if it is transposed, along its other axis.
const uint8_t* vector_of(uint64_t descriptor, bool transposed, int index, int k) {
    auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
    uint32_t start = field(0), leading = field(16), stride = field(32);
    if (descriptor >> 46 != 1 << 16) fail("a descriptor has another swizzle than that of 128 bytes");
    if (transposed) return swizzled(start + index / 64 * leading + index % 64 * 2 + k / 8 * stride + k % 8 * ROW_BYTES);
    return swizzled(start + index / 8 * stride + index % 8 * ROW_BYTES + k * 2);
}

float widen(uint16_t bits, bool is_bf16) {
    return is_bf16 ? __uint_as_float(uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

// This thread's share of the bytes of both factors. The warpgroup's shares are all of them.
struct Share {
    uint8_t vectors[3][16];

    explicit Share(const Product& product) : vectors{} {
        int own = threadIdx.x % WARPGROUP;
        if (product.registers) memcpy(vectors[0], product.registers, 16);
        else seen_copy(vectors[0], vector_of(product.left, false, own / 2, own % 2 * 8), 16);
        for (int i = 0; i < product.columns / 64; i++) {
            int vector = i * WARPGROUP + own;
            const uint8_t* from = product.right_is_transposed ? vector_of(product.right, true, vector / K * 8, vector % K)
                                                              : vector_of(product.right, false, vector / 2, vector % 2 * 8);
            seen_copy(vectors[1 + i], from, 16);
        }
    }
};

struct Started {
    Product product;
    Share share;
    int batch;
};

struct BoxCopy {
    uint8_t* to;
    Map map;
    int at[4];
    uint64_t* barrier;
};

// Nothing here allocates while a kernel runs, which the sanitizer would see.
struct Units {
    struct Thread {
        alignas(Started) uint8_t products[64][sizeof(Started)];
        int started, done, batch;
        bool has_begun;

        Started& operator[](int index) { return *reinterpret_cast<Started*>(products[index % 64]); }
    } threads[3 * WARPGROUP];
    BoxCopy copies[256];
    int copy_count;
};

__attribute__((tls_model("initial-exec"))) thread_local Units* units;

Units::Thread& own_products() { return units->threads[threadIdx.x]; }

void work_out(const Product& product) {
    int lane = threadIdx.x % 32, row = threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
    const Words* fragments = product.registers ? exchange(~0u, product.registers, 4) : nullptr;
    auto element = [&](const void* vector, int index) { return widen(static_cast<const uint16_t*>(vector)[index], product.is_bf16); };
    float left[2][K];
    for (int half = 0; half < 2; half++) {
        for (int k = 0; k < K; k++) {
            left[half][k] = fragments ? element(&fragments[lane / 4 * 4 + k % 8 / 2].at[k / 8 * 2 + half], k % 2)
                                      : element(vector_of(product.left, false, row + 8 * half, k / 8 * 8), k % 8);
        }
    }
    for (int block = 0; block < product.columns / 8; block++) {
        float* sums = product.sums[block];
        for (int i = 0; i < 4 && !product.adds; i++) sums[i] = 0;
        const uint8_t* vectors[2];
        for (int k = 0; k < K; k++) {
            if (product.right_is_transposed) vectors[0] = vectors[1] = vector_of(product.right, true, 8 * block, k);
            for (int side = 0; side < 2; side++) {
                int column = lane % 4 * 2 + side;
                if (!product.right_is_transposed && k % 8 == 0) vectors[side] = vector_of(product.right, false, 8 * block + column, k);
                float right = element(vectors[side], product.right_is_transposed ? column : k % 8);
                sums[side] += left[0][k] * right, sums[side + 2] += left[1][k] * right;
            }
        }
    }
}

// An mbarrier's 64 bits.
struct Phases {
    uint8_t parity;
    // The sanitizer's clock for each parity is the address of one of these.
    uint8_t arrivals, missing;
    int32_t bytes;

    static Phases& of(uint64_t& barrier) { return reinterpret_cast<Phases&>(barrier); }
    void* clock(uint32_t of_parity) { return of_parity ? &missing : &arrivals; }

    void advance() {
        if (missing == 0 && bytes == 0) parity ^= 1, missing = arrivals;
        wake_sleepers();
    }
};

void land(const BoxCopy& copy) {
    const Map& map = copy.map;
    Phases& phases = Phases::of(*copy.barrier);
    acquire(phases.clock(phases.parity));
    for (uint32_t row = 0; row < map.box_rows; row++) {
        uint8_t bytes[ROW_BYTES];
        uint64_t at[4] = {uint64_t(copy.at[0]), uint64_t(copy.at[1]) + row, uint64_t(copy.at[2]), uint64_t(copy.at[3])};
        const uint8_t* from = map.data;
        bool is_inside = true;
        for (int axis = 0; axis < 4; axis++) is_inside &= at[axis] < map.extents[axis], from += at[axis] * map.strides[axis];
        seen_fill(bytes, 0, ROW_BYTES);
        if (is_inside) seen_copy(bytes, from, std::min<uint64_t>(ROW_BYTES, 2 * (map.extents[0] - at[0])));
        for (int i = 0; i < ROW_BYTES; i += 16) seen_copy(swizzled(shared_address(copy.to) + row * ROW_BYTES + i), bytes + i, 16);
    }
    release(phases.clock(phases.parity));
    phases.bytes -= map.box_rows * ROW_BYTES;
    phases.advance();
}

}  // namespace

void expect_idle() {
    if (!units) units = static_cast<Units*>(zeroed_memory(sizeof(Units)));
    if (units->copy_count) fail("a block ended before its bulk copies did");
    units->copy_count = 0;
    for (unsigned thread = 0; thread < std::min<unsigned>(blockDim.x, std::size(units->threads)); thread++) {
        Units::Thread& own = units->threads[thread];
        if (own.started != own.done) fail("a thread ended before its products did");
        own.done = own.started;
    }
}

void begin_products() { own_products().has_begun = true; }
void commit_products() { own_products().batch++, own_products().has_begun = false; }

void start_product(const Product& product) {
    Units::Thread& own = own_products();
    if (!own.has_begun) fail("a batch of products has no fence before it");
    if (own.started - own.done == std::ssize(own.products)) fail("too many products are under way");
    own[own.started++] = {product, Share(product), own.batch};
}

void await_products(int pending) {
    Units::Thread& own = own_products();
    for (; own.done < own.started && own[own.done].batch < own.batch - pending; own.done++) {
        Started& started = own[own.done];
        Share now(started.product);
        if (!std::equal(now.vectors[0], now.vectors[0] + sizeof now, started.share.vectors[0], std::equal_to<>())) {
            fail("a product's factor changed while it was under way");
        }
        work_out(started.product);
    }
    // The warp waits as one, so any of its lanes may then say that the factors are free.
    exchange(~0u, nullptr, 0, true);
}

void create_barrier(uint64_t& barrier, uint32_t arrivals) { Phases::of(barrier) = {0, uint8_t(arrivals), uint8_t(arrivals), 0}; }

void arrive(uint64_t& barrier, uint32_t expected_bytes) {
    Phases& phases = Phases::of(barrier);
    if (phases.missing == 0 || phases.parity > 1) fail("a thread arrived at a barrier that does not expect it");
    release(phases.clock(phases.parity));
    phases.missing--, phases.bytes += expected_bytes;
    phases.advance();
}

void await_phase(uint64_t& barrier, uint32_t parity) {
    Phases& phases = Phases::of(barrier);
    while (phases.parity == parity) {
        BoxCopy* end = units->copies + units->copy_count;
        BoxCopy* copy = std::find_if(units->copies, end, [&](const BoxCopy& copy) { return copy.barrier == &barrier; });
        if (copy == end) {
            sleep();
            continue;
        }
        land(*copy);
        *copy = units->copies[--units->copy_count];
    }
    acquire(phases.clock(parity));
}

void copy_box(void* to, const Map& map, const int (&at)[4], uint64_t& barrier) {
    if (shared_address(to) % 1024) fail("a bulk copy's destination is not aligned");
    if (units->copy_count == std::ssize(units->copies)) return fail("too many bulk copies are under way");
    seen_fill(to, 0xff, map.box_rows * ROW_BYTES);
    release(Phases::of(barrier).clock(Phases::of(barrier).parity));
    units->copies[units->copy_count++] = {static_cast<uint8_t*>(to), map, {at[0], at[1], at[2], at[3]}, &barrier};
    wake_sleepers();
}

}  // namespace emulator
