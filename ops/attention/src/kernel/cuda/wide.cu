// Prefill: a block has a tile of columns and all the keys that they see, and each team its own columns.
#include "flash.cuh"
#include "prefill.cuh"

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

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        Piece piece = find_tile<Core::COLUMNS>(p, blockIdx.x / p.kv_heads / p.slices);
        if (piece.item < 0) return;
        if (team() == 0) {
            Unit found(p, piece.item, blockIdx.x % p.kv_heads);
            if (lane() == 0) shared.unit = found;
        }
        __syncthreads();
        const Unit& unit = shared.unit;
        int columns = unit.columns(p), first = first_column_of<Core::COLUMNS>(columns, piece);
        int start = blockIdx.x / p.kv_heads % p.slices * Core::VALUE_SIZE, end = least(start + Core::VALUE_SIZE, p.value_size);
        Core core(p, unit, shared.tiles, first, start);
        core.attend(unit.visible(p, first, least(first + Core::COLUMNS, columns) - 1));
        store_columns<T>(core, start, end);
    }
};

}  // namespace

OW_KERNEL(wide) {
    return with_float(dtype, [&](auto zero) {
        using T = decltype(zero);
        constexpr int TILES = ON_TENSOR_CORES<T> ? FIRST_HOPPER_TILE : sizeof PLAIN_TILES / sizeof(AttentionTile);
        return variant_entry<Wide, T, TILES - NARROW_TILES>(variant - NARROW_TILES);
    });
}
