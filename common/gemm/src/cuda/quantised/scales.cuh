// Decoding a superblock's scales, as its `PackedFormat` describes them.
#pragma once

#include "panels.cuh"

// One channel's values in one group are `scale * (level + shift - offset)` with a zero point, and otherwise
// `scale * level + offset`.
struct GroupScale {
    f32 scale, offset, shift;
};

// Two lanes share each channel.
OW_DEVICE int scale_channel() { return fresh_lane() % PANEL; }

OW_DEVICE f32 half_e8m0(u32 byte) { return __uint_as_float(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23); }

OW_DEVICE f32 half_e4m3(u32 byte) {
    constexpr u32 REBIAS = (127 - 8) << 23;
    return byte < 8 ? byte * (1.0f / 1024) : __uint_as_float((byte << 20) + REBIAS);
}

// Reads a field for N groups in a row, unless the format has none. Groups with a field each must start an entry.
template <int N>
OW_DEVICE void read_field(const FloatField& field, const u8* const (&entries)[N], f32 (&to)[N]) {
    if (field.encoding == NO_FIELD) return;
    int at = field.at + scale_channel() * field.stride;
    auto each = [&](auto read) {
        OW_UNROLL
        for (int i = 0; i < N; i++) to[i] = read(entries[i] + at, i);
    };
    switch (field.encoding) {
    case F16_FIELD: return each([](const u8* from, int) { return widen(read_at<f16>(from)); });
    case BF16_FIELD: return each([](const u8* from, int) { return widen(read_at<bf16>(from)); });
    case F32_FIELD: return each([](const u8* from, int) { return read_at<f32>(from); });
    case U8_FIELD: return each([](const u8* from, int) { return f32(*from); });
    case HALF_E8M0_FIELD: return each([](const u8* from, int) { return half_e8m0(*from); });
    default: return each([](const u8* from, int i) { return half_e4m3(from[i * PANEL]); });
    }
}

// With one level of scales, a lane takes four groups in a row. They are a whole entry where each has a field of it.
template <class Put>
OW_DEVICE void read_float_scales(const PackedFormat& format, const u8* bytes, Put put) {
    constexpr int N = 4;
    _Pragma("unroll 1") for (int first = fresh_lane() / PANEL * N; first < SUPERBLOCK_BLOCKS << format.group_log; first += 2 * N) {
        const u8* entries[N];
        f32 scales[N], factors[N], offsets[N], shifts[N];
        OW_UNROLL
        for (int i = 0; i < N; i++) {
            entries[i] = bytes + ((first + i) >> (format.group_log + format.layout.span_log)) * format.layout.entry_pitch;
            // Adding -0 keeps even a zero's sign.
            scales[i] = factors[i] = 1, offsets[i] = -0.0f, shifts[i] = 0;
        }
        read_field(format.scale, entries, scales);
        read_field(format.factor, entries, factors);
        read_field(format.offset, entries, offsets);
        read_field(format.shift, entries, shifts);
        OW_UNROLL
        for (int i = 0; i < N; i++) put(first + i, GroupScale{scales[i] * factors[i], offsets[i], shifts[i]});
    }
}

// The word with the integers of four groups, moved down to the two that this lane takes.
OW_DEVICE u32 read_quad(const IntegerFields& fields, int quad, const u8* entry) {
    u32 word = 0;
    OW_UNROLL
    for (const BitField& field : fields.quads[quad]) {
        if (!field.mask) break;
        const u8* from = entry + field.at + scale_channel() * field.size;
        word |= field_bits(field, field.size == sizeof(u32) ? read_at<u32>(from) : read_at<u16>(from));
    }
    return word >> fresh_lane() / PANEL * 2 * fields.pitch;
}

OW_DEVICE f32 integer_at(const IntegerFields& fields, u32 word, int index) {
    return fmaf(f32((word >> index * fields.pitch & fields.mask) ^ fields.sign_bit), fields.step, fields.base);
}

// Both levels are multiplied out, which is exact.
template <class Put>
OW_DEVICE void read_two_level_scales(const PackedFormat& format, const u8* bytes, Put put) {
    const u8* entry[] = {bytes};
    f32 scale[] = {1};
    f32 minimum[] = {-0.0f};
    read_field(format.scale, entry, scale);
    read_field(format.offset, entry, minimum);
    _Pragma("unroll 1") for (int quad = 0; quad < 2 << format.group_log; quad++) {
        u32 scales = read_quad(format.integer_scales, quad, bytes);
        u32 minima = read_quad(format.integer_minima, quad, bytes);
        OW_UNROLL
        for (int i = 0; i < 2; i++) {
            put(4 * quad + fresh_lane() / PANEL * 2 + i,
                GroupScale{scale[0] * integer_at(format.integer_scales, scales, i),
                           minimum[0] * integer_at(format.integer_minima, minima, i), 0});
        }
    }
}

// The team calls `put(group, scale)` once for each group and `scale_channel()`. Past a short superblock's last block
// the scales mean nothing.
template <class Put>
OW_DEVICE void read_scales(const PackedFormat& format, const Superblock& superblock, Put put) {
    if (format.integer_scales.mask) read_two_level_scales(format, superblock.bytes, put);
    else read_float_scales(format, superblock.bytes, put);
}
