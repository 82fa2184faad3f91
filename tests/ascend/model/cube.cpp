// The cube unit, and the moves that feed it. A fractal is 16 rows of one block each, or in L0C of 16 sums.
#include <cstring>

#include "state.h"

namespace model {
namespace {

constexpr u32 SIDE = 16, FRACTAL = SIDE * BLOCK, SUMS = SIDE * SIDE * sizeof(float);

u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }

Local after(Local at, u64 bytes) { return {at.buffer, at.lease, at.offset + bytes, at.type}; }

// A matrix of L0 as dense rows of floats. `nz` says that its fractals run down first.
std::vector<float> unpack(Local at, Memory memory, u32 rows, u32 inner, bool nz) {
    u32 size = size_of(at.type), c0 = BLOCK / size, down = div_ceil(rows, SIDE), across = div_ceil(inner, c0);
    const u8* data = touch(at, down * across * FRACTAL, memory, FRACTAL, false);
    std::vector<float> values(rows * inner);
    for (u32 row = 0; row < rows; row++) {
        for (u32 k = 0; k < inner; k++) {
            u32 fractal = nz ? k / c0 * down + row / SIDE : row / SIDE * across + k / c0;
            const u8* element = data + fractal * FRACTAL + row % SIDE * BLOCK + k % c0 * size;
            values[row * inner + k] = at.type == Type::F32
                                          ? *reinterpret_cast<const float*>(element)
                                          : widen(*reinterpret_cast<const uint16_t*>(element), at.type);
        }
    }
    return values;
}

// A square of 16 by 16 is one fractal or two, side by side. Those of `to` are `gap` others apart.
template <class T>
void transpose(u8* to, const u8* from, u32 gap) {
    constexpr u32 C0 = BLOCK / sizeof(T);
    for (u32 row = 0; row < SIDE; row++) {
        for (u32 column = 0; column < SIDE; column++) {
            std::memcpy(to + row / C0 * (gap + 1) * FRACTAL + column * BLOCK + row % C0 * sizeof(T),
                        from + column / C0 * FRACTAL + row * BLOCK + column % C0 * sizeof(T), sizeof(T));
        }
    }
}

}  // namespace

void load_nz(Local to, u64 address, u32 rows, u32 columns, u32 row_stride, u32 column_stride) {
    expect(rows <= 16384 && row_stride >= 1 && column_stride >= 1 && column_stride <= 16384, "parameter",
           "an Nd2NzParams out of range");
    issue(MTE2);
    u32 size = size_of(to.type), bytes = columns * size;
    for (u32 row = 0; row < rows; row++) {
        const u8* from = touch_global(address + u64(row) * row_stride * size, bytes, false);
        for (u32 done = 0; done < bytes; done += BLOCK) {
            u8* block = touch(after(to, u64(done) * column_stride + row * BLOCK), BLOCK, L1, BLOCK, true);
            std::memset(block, 0, BLOCK);
            std::memcpy(block, from + done, std::min(BLOCK, bytes - done));
        }
    }
}

void load_fractals(Local to, Local from, u32 count, u32 stride, bool transposes) {
    expect(count > 0, "parameter", "a LoadData of no fractals, or of 256");
    expect(!transposes || size_of(to.type) == 2, "dtype", "a LoadData that transposes other than 16 bits");
    issue(MTE1);
    u8* out = touch(to, count * FRACTAL, memory_of(to) == L0A ? L0A : L0B, FRACTAL, true);
    for (u32 i = 0; i < count; i++) {
        const u8* in = touch(after(from, u64(i) * stride * FRACTAL), FRACTAL, L1, BLOCK, false);
        if (transposes) transpose<uint16_t>(out + i * FRACTAL, in, 0);
        else std::memcpy(out + i * FRACTAL, in, FRACTAL);
    }
}

void load_squares(Local to, Local from, u32 count, u32 gap) {
    expect(device().chip.is_recent(), "parameter", "LoadDataWithTranspose, which this chip lacks");
    expect(count > 0 && gap + 1 >= count, "parameter", "a LoadDataWithTranspose of no squares, or that overlap");
    issue(MTE1);
    u8* out = touch(to, count * FRACTAL, L0B, FRACTAL, true);
    touch(after(to, (gap + 1) * FRACTAL), count * FRACTAL, L0B, FRACTAL, true);
    for (u32 i = 0; i < count; i++) {
        transpose<float>(out + i * FRACTAL, touch(after(from, 2 * i * FRACTAL), 2 * FRACTAL, L1, BLOCK, false), gap);
    }
}

void multiply(Local c, Local a, Local b, u32 m, u32 n, u32 k, bool clears) {
    const Chip& chip = device().chip;
    bool is_float = a.type == Type::F16 || a.type == Type::BF16 || a.type == Type::F32;
    expect(chip.is_recent() ? is_float : chip.architecture && a.type == Type::F16, "dtype",
           "a product that this chip cannot sum in f32");
    expect(m && n && k && m <= 4095 && n <= 4095 && k <= 4095, "parameter", "an MmadParams out of range");
    expect_modelled(m > 1, "Mmad, with one row in another layout,");
    issue(M);
    auto left = unpack(a, L0A, m, k, chip.architecture == 3510), right = unpack(b, L0B, n, k, true);
    u32 down = div_ceil(m, SIDE), bytes = down * div_ceil(n, SIDE) * SUMS;
    float* sums = reinterpret_cast<float*>(touch(c, bytes, L0C, SUMS, true));
    if (clears) std::memset(sums, POISON, bytes);
    for (u32 row = 0; row < m; row++) {
        for (u32 column = 0; column < n; column++) {
            float &place = sums[(column / SIDE * down * SIDE + row) * SIDE + column % SIDE], sum = clears ? 0 : place;
            for (u32 i = 0; i < k; i++) sum += left[row * k + i] * right[column * k + i];
            place = sum;
        }
    }
    // With this many sums, the unit keeps its own accumulations in order.
    if (m / SIDE * (n / SIDE) >= 10) settle(M);
}

void fixpipe(u64 address, Local from, u32 rows, u32 columns, u32 from_stride, u32 to_stride) {
    constexpr u32 ROW = SIDE * sizeof(float);
    expect(device().chip.architecture != 2002, "parameter", "Fixpipe, which this chip lacks");
    expect(columns % SIDE == 0, "alignment", "a Fixpipe that is not whole fractals wide");
    expect(columns <= 4095 && rows <= 8192 && to_stride, "parameter", "a FixpipeParamsV220 out of range");
    issue(FIX);
    for (u32 column = 0; column < columns; column += SIDE) {
        const u8* sums = touch(after(from, u64(column / SIDE) * from_stride * ROW), rows * ROW, L0C, ROW, false);
        for (u64 row = 0; row < rows; row++) {
            std::memcpy(touch_global(address + (row * to_stride + column) * sizeof(float), ROW, true), sums + row * ROW,
                        ROW);
        }
    }
}

void sums_to_ub(Local to, Local from, u32 fractals) {
    expect(device().chip.architecture == 2002, "parameter", "a DataCopy from L0C to UB, which this chip lacks");
    issue(V);
    std::memcpy(touch(to, fractals * SUMS, UB, BLOCK, true), touch(from, fractals * SUMS, L0C, SUMS, false),
                fractals * SUMS);
}

}  // namespace model
