// What the kernels for prefill share: finding a tile of columns, and storing its results.
#pragma once

#include "partial.cuh"

// The sequence of the tile numbered `wanted`, and the tile's number in it. The whole team calls it.
template <int COLUMNS>
OW_DEVICE Piece find_tile(const AttentionParams& p, u32 wanted) {
    if (p.batch == DENSE) return {wanted / p.pieces < p.sequences ? i64(wanted / p.pieces) : -1, wanted % p.pieces};
    i64 valid = Unit::valid_sequences(p, p.sequences);
    Piece piece = find_piece(wanted, valid + 1, [&](i64 sequence) {
        u32 columns = Unit::queries_of(p, sequence, valid).len * p.group;
        return sequence < valid && columns <= p.narrow_columns ? 0 : div_ceil<u32>(columns, COLUMNS);
    });
    return {piece.item == valid ? p.sequences : piece.item, piece.index};
}

// A sequence's last tiles see the most keys, so they start first.
template <int COLUMNS>
OW_DEVICE int first_column_of(int columns, Piece piece) {
    return (div_ceil(columns, COLUMNS) - 1 - piece.index) * COLUMNS;
}

// The team stores the features from `start` to `end` of its columns of a finished softmax.
template <class T, class Core>
OW_DEVICE void store_columns(const Core& core, int start, int end) {
    const AttentionParams& p = core.p;
    const Unit& unit = core.unit;
    int first = core.first_column, columns = unit.columns(p);
    // A bit for each of the team's columns whose sums are not finite though its weights are.
    u32 spoilt = 0;
    OW_UNROLL
    for (int i = 0; i < 2 * Core::DOWN; i++) {
        constexpr f32 EXCESS = 1 << Core::HEADROOM;
        int column = first + Core::own_column(i);
        if (column >= columns) continue;
        f32 factor = normaliser<T>(p, unit, column, core.top[i], core.total[i] / EXCESS, start + sum_column(0) == 0) / EXCESS;
        f32 probe = 0;
        T* out = unit.of_column<T>(p, p.out, column);
        OW_UNROLL
        for (int j = 0; j < Core::VALUE_SIZE / 8; j++) {
            const f32* pair = &core.sums[i / 2][j][i % 2 * 2];
            auto pack = Pack<T, 2>::of([&](int side) { return probe += pair[side], pair[side] * factor; });
            int feature = start + 8 * j + sum_column(0);
            if (!Core::PLAIN && !p.whole) store<false>(out + feature, end - feature, pack);
            else if (feature < end) store<true>(out + feature, 2, pack);
        }
        spoilt |= u32(!is_finite(probe) && is_finite(core.total[i])) << (Core::own_column(i) - Core::team_column());
    }
    if (!votes(spoilt != 0)) return;
    sync_team();
    for (spoilt = reduce(spoilt, [](u32 a, u32 b) { return a | b; }); spoilt; spoilt &= spoilt - 1) {
        int column = first + Core::team_column() + __ffs(spoilt) - 1;
        for (int base = start; base < end; base += 4 * LANES) {
            Partial sum = recompute<T>(p, unit, column, base + 4 * lane());
            store_output<T>(p, unit, column, base + 4 * lane(), end, sum, normaliser<T>(p, unit, column, sum.top, sum.total, false));
        }
    }
}
