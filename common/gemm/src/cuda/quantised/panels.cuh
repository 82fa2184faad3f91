// A packed weight's header and panels, and how a team brings one superblock of a panel into shared memory.
//
// A panel is 16 output channels over all of K. Kernels take any format in superblocks of eight blocks of 32 values.
#pragma once

#include <ow/launch.cuh>
#include <ow/matrices.cuh>

#include <gemm.h>

constexpr int PANEL = 16, LINE = 64, BLOCK = 32, SUPERBLOCK = 256, SUPERBLOCK_BLOCKS = SUPERBLOCK / BLOCK;

// What follows from it takes no registers while the products run.
OW_DEVICE int fresh_lane() { return fresh_thread_index() % LANES; }

template <class T>
OW_DEVICE T read_at(const u8* address) {
    return *reinterpret_cast<const T*>(address);
}

// A packed weight is a tensor of bytes, so it may start at any address.
template <class Bits>
OW_DEVICE Bits read_unaligned(const u8* address) {
    if (reinterpret_cast<u64>(address) % sizeof(Bits) == 0) return read_at<Bits>(address);
    u32 bits = 0;
    OW_UNROLL
    for (int i = 0; i < int(sizeof(Bits)); i++) bits |= u32(address[i]) << 8 * i;
    return Bits(bits);
}

// A header is checked by 16 lanes, each with one word. Reading it is a step of its own, so that no one need wait for it.
constexpr int HEADER_WORDS = sizeof(HeaderCheck::expected) / sizeof(u32);

OW_DEVICE u32 read_header_word(const HeaderCheck& header) {
    const u8* bytes = reinterpret_cast<const u8*>(header.found);
    return bytes ? read_unaligned<u32>(bytes + lane() % HEADER_WORDS * sizeof(u32)) : 0;
}

// Reports the first wrong byte of this lane's word, if there is one.
OW_DEVICE bool is_damaged(const HeaderCheck& header, u32 word) {
    u32 wrong = header.found ? word ^ header.expected[lane() % HEADER_WORDS] : 0;
    if (wrong) report(header.damage, word >> (__ffs(wrong) - 1) / 8 * 8 & 0xff);
    return wrong;
}

// The k that the code at `place` belongs to. An index from a damaged weight must not lead outside the row.
OW_DEVICE i64 permuted(u64 order, i64 group, i64 inner, i64 place) {
    if (!order) return place;
    const u8* index = reinterpret_cast<const u8*>(order) + (group * inner + place) * sizeof(u32);
    return least<i64>(read_unaligned<u32>(index), inner - 1);
}

// Starts the team's fetches of the panel's prefix and of one superblock. Zeros fill up a short one.
OW_DEVICE void fetch_superblock(const PanelLayout& layout, const u8* panel, u32 superblock, u8* to) {
    constexpr int STEP = LANES * VECTOR<u8>;
    const u8* from = panel + u64(superblock) * layout.superblock_bytes;
    int prefix = layout.prefix_bytes;
    int end = prefix + layout.superblock_bytes;
    int present = superblock + 1 == layout.superblocks ? prefix + layout.last_bytes : end;
    if (reinterpret_cast<u64>(panel) % VECTOR<u8>) {
        _Pragma("unroll 1") for (int at = fresh_lane(); at < end; at += LANES) to[at] = at < present ? (at < prefix ? panel : from)[at] : 0;
        return;
    }
    auto fetch_vector = [&](const u8* start, int at) {
        fetch(reinterpret_cast<f32*>(to + at), reinterpret_cast<const f32*>(start + at), at < present);
    };
    int own = fresh_lane() * VECTOR<u8>;
    if (own < prefix) fetch_vector(panel, own);
    _Pragma("unroll 1") for (int at = prefix + own; at < end; at += STEP) fetch_vector(from, at);
}

// A superblock that has arrived.
struct Superblock {
    const u8* bytes;
    const u8* first_codes;
    int blocks;

    OW_DEVICE Superblock(const PanelLayout& layout, const u8* bytes, u32 index) : bytes(bytes) {
        bool is_last = index + 1 == layout.superblocks;
        first_codes = bytes + (is_last ? layout.last_codes_at : layout.codes_at);
        blocks = is_last ? layout.last_blocks : SUPERBLOCK_BLOCKS;
    }

    OW_DEVICE const u8* codes(const PanelLayout& layout, int block) const {
        return first_codes + block * layout.block_bytes + (block >> layout.span_log) * layout.gap_bytes;
    }
};

// The bits of a field, from the word that holds them.
OW_DEVICE u32 field_bits(const BitField& field, u32 word) {
    return (word >> field.shift % 32 | word << (32 - field.shift) % 32) & field.mask;
}
