// Decoding: a block has up to sixteen columns and one chunk of the keys, which its teams share out.
// A second kernel merges the chunks of sequences that have several.
#include "flash.cuh"
#include "partial.cuh"

namespace {

template <class T, int VARIANT, bool LOOKS_AHEAD>
struct Narrow {
    using Params = AttentionParams;
    using Core = Flash<T, VARIANT, LOOKS_AHEAD>;
    static constexpr int THREADS = Core::THREADS, BLOCKS = Core::VALUE_SIZE > 128 || !ON_TENSOR_CORES<T> ? 2 : 3;

    union Shared {
        typename Core::Tiles tiles;
        alignas(16) f32 partials[Core::TEAMS][16][4 + Core::VALUE_SIZE + 4];
    };

    static OW_DEVICE void share(const Core& core, Shared& shared) {
        constexpr f32 EXCESS = 1 << Core::HEADROOM;
        OW_UNROLL
        for (int i = 0; i < 2; i++) {
            f32* to = shared.partials[team()][Core::own_column(i)];
            if (sum_column(0) == 0) to[0] = core.top[i], to[1] = core.total[i] / EXCESS;
            OW_UNROLL
            for (int j = 0; j < Core::VALUE_SIZE / 8; j++) {
                auto pair = Pack<f32, 2>::of([&](int side) { return core.sums[0][j][2 * i + side] / EXCESS; });
                store<true>(to + 4 + 8 * j + sum_column(0), 2, pair);
            }
        }
        __syncthreads();
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        // Heads come first, since theirs are the neighbouring rows of a page.
        u32 rest = blockIdx.x;
        auto next = [&](u32 count) {
            u32 index = rest % count;
            return rest /= count, index;
        };
        u32 kv_head = next(p.kv_heads);
        int start = next(p.slices) * Core::VALUE_SIZE, first = next(div_ceil(p.narrow_columns, 16u)) * 16, chunk = next(p.pieces);
        Unit unit(p, rest, kv_head);
        int columns = least(unit.columns(p) - first, 16), end = least(start + Core::VALUE_SIZE, p.value_size);
        if (!unit.is_narrow(p) || columns <= 0) return;

        for (Chunks chunks(p, unit); chunk < chunks.count; chunk += p.pieces) {
            Core core(p, unit, shared.tiles, first, start);
            core.attend(chunks[chunk]);
            share(core, shared);
            for (int column = team(); column < columns; column += Core::TEAMS) {
                _Pragma("unroll 1") for (int own = 4 * lane(); own - 4 * lane() < Core::VALUE_SIZE; own += 4 * LANES) {
                    Partial sum;
                    OW_UNROLL
                    for (auto& partials : shared.partials) sum.merge(Partial::read(partials[column], own, Core::VALUE_SIZE));
                    if (chunks.count == 1) conclude<T>(p, unit, first + column, start + own, end, sum);
                    else sum.write(partials_of(p, unit, first + column) + chunk * Partial::pitch(p.value_size), start + own, end);
                }
            }
            __syncthreads();
        }
    }
};

template <class T, int VARIANT>
using Plainly = Narrow<T, VARIANT, false>;
template <class T, int VARIANT>
using LookingAhead = Narrow<T, VARIANT, true>;

// A block for each column. Its teams merge every TEAMS-th chunk, and the first then merges theirs.
template <class T, int>
struct Merge {
    using Params = AttentionParams;
    static constexpr int THREADS = MERGE_THREADS, BLOCKS = 2, TEAMS = THREADS / LANES;

    struct Shared {
        Partial partials[TEAMS][LANES];
    };

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        u32 column = blockIdx.x % p.narrow_columns, index = blockIdx.x / p.narrow_columns;
        Unit unit(p, index / p.kv_heads, index % p.kv_heads);
        if (!unit.is_narrow(p) || int(column) >= unit.columns(p)) return;
        int count = Chunks(p, unit).count;
        if (count == 1) return;
        for (int base = 0; base < greatest(p.value_size, 1); base += 4 * LANES) {
            int feature = base + 4 * lane();
            Partial parts[MOST_CHUNKS / TEAMS], sum;
            OW_UNROLL
            for (u32 i = 0; i < MOST_CHUNKS / TEAMS; i++) {
                int chunk = i * TEAMS + team();
                const f32* from = partials_of(p, unit, column) + chunk * Partial::pitch(p.value_size);
                if (chunk < count) parts[i] = Partial::read(from, feature, p.value_size);
            }
            OW_UNROLL
            for (const Partial& part : parts) sum.merge(part);
            shared.partials[team()][lane()] = sum;
            __syncthreads();
            if (team() == 0) {
                for (int other = 1; other < TEAMS; other++) sum.merge(shared.partials[other][lane()]);
                conclude<T>(p, unit, column, feature, p.value_size, sum);
            }
            __syncthreads();
        }
    }
};

}  // namespace

OW_KERNEL(narrow) { return float_entry<Plainly, NARROW_TILES>(dtype, variant); }
OW_KERNEL(narrow_looking_ahead) { return tensor_core_entry<LookingAhead, LOOKING_TILES>(dtype, variant); }
OW_KERNEL(merge) { return float_entry<Merge>(dtype, variant); }
