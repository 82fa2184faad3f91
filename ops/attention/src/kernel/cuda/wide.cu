// Prefill: a block has a tile of columns and all the keys that they see, and each team its own columns.
#include "flash.cuh"
#include "partial.cuh"

namespace {

template <class T, int INDEX>
struct Wide {
    using Params = AttentionParams;
    using Core = Flash<T, NARROW_TILES + INDEX>;
    static constexpr int THREADS = Core::THREADS, BLOCKS = 2;

    struct Shared {
        typename Core::Tiles tiles;
        // The main loop has no registers to spare for it.
        Unit unit;
    };

    // A sequence's last tiles see the most keys, so they start first.
    static OW_DEVICE Piece find_tile(const Params& p, u32 wanted) {
        if (p.batch == DENSE) return {wanted / p.pieces, wanted % p.pieces};
        return find_piece(wanted, i64(p.sequences) + 1, [&](i64 sequence) {
            u32 columns = Unit::queries_of(p, sequence).len * p.group;
            return sequence < p.sequences && columns <= p.narrow_columns ? 0 : div_ceil<u32>(columns, Core::COLUMNS);
        });
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        Piece piece = find_tile(p, blockIdx.x / p.kv_heads / p.slices);
        if (piece.item < 0) return;
        if (threadIdx.x == 0) shared.unit = Unit(p, piece.item, blockIdx.x % p.kv_heads);
        __syncthreads();
        const Unit& unit = shared.unit;
        int columns = unit.columns(p), first = (div_ceil(columns, Core::COLUMNS) - 1 - piece.index) * Core::COLUMNS;
        int start = blockIdx.x / p.kv_heads % p.slices * Core::VALUE_SIZE, end = least(start + Core::VALUE_SIZE, p.value_size);
        Core core(p, unit, shared.tiles, first, start);
        core.attend(unit.visible(p, first, least(first + Core::COLUMNS, columns) - 1));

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
};

}  // namespace

OW_KERNEL(wide) {
    return with_float(dtype, [&](auto zero) {
        using T = decltype(zero);
        constexpr int TILES = (ON_TENSOR_CORES<T> ? sizeof TENSOR_TILES : sizeof PLAIN_TILES) / sizeof(AttentionTile);
        return variant_entry<Wide, T, TILES - NARROW_TILES>(variant - NARROW_TILES);
    });
}
