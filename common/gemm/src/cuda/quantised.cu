// The product with a quantised weight, which is read as the CPU packed it.
//
// A block takes one tile of rows and a few panels. Each team has one panel, and where there are few, several teams
// share out its superblocks. Those stream through stages in shared memory, beside the rows' prepared values. The teams'
// sums then meet in the same memory, where they are added in a fixed order for the epilogue.
#include "epilogue.cuh"
#include "quantised/multiply.cuh"

namespace {

// A block for each row.
template <class V, int>
struct Prepare {
    using Params = QuantisedInput;
    using Shared = InputRow;
    static constexpr int THREADS = PREPARE_TEAMS * LANES, BLOCKS = 2;

    static OW_DEVICE void run(const Params& p, InputRow& input) {
        Work work = find_work<1>(p, blockIdx.x);
        if (work.rows <= 0 || work.group < 0) return;
        input.open<V>(p, work);
        auto* prepared = reinterpret_cast<Activations<V>*>(p.prepared) + work.first;
        _Pragma("unroll 1") for (i64 superblock = team(); superblock * SUPERBLOCK < p.inner; superblock += blockDim.x / LANES) {
            input.prepare(p, superblock, prepared[superblock * p.rows]);
        }
    }
};

template <class V, int VARIANT>
struct Quantised {
    using Params = QuantisedParams;
    static constexpr QuantisedTile TILE = QUANTISED_TILES[VARIANT];
    static constexpr int ROWS = TILE.rows, TILES = ROWS / TILE_ROWS, STAGES = QUANTISED_STAGES;
    static constexpr int THREADS = TILE.most_teams * LANES, BLOCKS = TILE.blocks;

    // The memory that `TeamLayout` describes follows it.
    struct Shared {
        InputRow input;
        StepFields steps[BLOCK_STEPS];
        // It waits here for the epilogue, which leaves its registers to the products.
        Work work;
    };
    static_assert(sizeof(Shared) == QUANTISED_DECLARED_BYTES);

    // This team's panel among the block's, and which of the shares of K it has.
    struct Share {
        int panel, split;
    };

    // The panels of the output that a block has. A gated one has as many up panels after them.
    static OW_DEVICE int output_panels(const Params& p) { return p.teams.panels >> p.epilogue.gated; }

    // Null if the weight ends before it.
    static OW_DEVICE const u8* find_panel(const Params& p, i64 group, int own) {
        bool is_up = own >= output_panels(p);
        i64 panel = i64(blockIdx.x % p.column_tiles) * output_panels(p) + own - (is_up ? output_panels(p) : 0);
        if (panel * PANEL >= p.epilogue.columns) return nullptr;
        return reinterpret_cast<const u8*>(is_up ? p.up_weight : p.weight) + group * p.group_bytes + panel * p.format.layout.panel_bytes;
    }

    // Sums this team's share of K.
    static OW_DEVICE void sweep(const Params& p, const Work& work, Share share, Shared& shared, Sums (&sums)[TILES]) {
        const PackedFormat& format = p.format;
        const TeamLayout& teams = p.teams;
        u8* memory = reinterpret_cast<u8*>(&shared + 1);
        auto* activations = reinterpret_cast<Activations<V>*>(memory + teams.activations_at);
        const u8* panel = find_panel(p, work.group, share.panel);
        // A single row is prepared here, while the weight is on its way. That saves a launch.
        bool prepares = VARIANT == 0 && !p.input.prepared;
        auto weight_stage = [&](u32 step) {
            int bytes = format.layout.prefix_bytes + format.layout.superblock_bytes;
            return memory + teams.weights_at + (team() * STAGES + step % STAGES) * bytes;
        };
        auto row_stage = [&](u32 step) { return activations + (share.split * STAGES + step % STAGES) * teams.rows; };

        auto fill = [&](u32 step) {
            u32 superblock = step * teams.splits + share.split;
            bool exists = superblock < format.layout.superblocks;
            if (exists && panel) fetch_superblock(format.layout, panel, superblock, weight_stage(step));
            if (exists && !prepares) {
                const auto* from = reinterpret_cast<const Activations<V>*>(p.input.prepared) + superblock * p.input.rows + work.first;
                constexpr int N = VECTOR<f32>;
                int words = work.rows * sizeof(Activations<V>) / sizeof(f32);
                _Pragma("unroll 1") for (int at = (share.panel * LANES + fresh_lane()) * N; at < words; at += teams.panels * LANES * N) {
                    fetch(reinterpret_cast<f32*>(row_stage(step)) + at, reinterpret_cast<const f32*>(from) + at, true);
                }
            }
            commit_fetches();
        };
        _Pragma("unroll 1") for (int step = 0; step < STAGES; step++) fill(step);
        if (SAME<V, i8> && threadIdx.x < BLOCK_STEPS * STEP_FIELDS) {
            u32 step = threadIdx.x / STEP_FIELDS;
            shared.steps[step][threadIdx.x % STEP_FIELDS] = format.steps[step][threadIdx.x % STEP_FIELDS];
        }
        if (prepares) shared.input.template open<V>(p.input, work);

        PanelProduct<V, TILES> product(teams.rows);
        auto* scales = reinterpret_cast<PanelScales*>(memory) + team() * (SUPERBLOCK_BLOCKS << format.group_log);
        _Pragma("unroll 1") for (u32 step = 0; step * teams.splits < format.layout.superblocks; step++) {
            u32 index = step * teams.splits + share.split;
            bool exists = index < format.layout.superblocks;
            if (exists && prepares && share.panel == 0) shared.input.prepare(p.input, index, *row_stage(step));
            await_fetches<STAGES - 1>();
            if (exists && panel) {
                Superblock superblock(format.layout, weight_stage(step), index);
                auto put = [&](int group, GroupScale found) {
                    f32 minimum = format.has_zero_point ? found.scale * (found.shift - found.offset) : found.offset;
                    scales[group].pairs[scale_channel() / 2].channels[scale_channel() % 2] = {found.scale, minimum};
                };
                if constexpr (SAME<V, i8>) read_scales(format, superblock, put);
                else read_float_scales(format, superblock.bytes, put);
                sync_team();
                product.add(format, {superblock, shared.steps, scales, row_stage(step), work.rows}, sums);
            }
            __syncthreads();
            fill(step + STAGES);
        }
    }

    // Each row of sums is a vector longer than it need be, so that rows start in different banks.
    static OW_DEVICE int sums_pitch(const Params& p) { return p.teams.panels * PANEL + VECTOR<f32>; }

    // Adds the teams' `parts`, which are `[splits][rows][pitch]`, to `start`, and stores the results.
    static OW_DEVICE void finish_tile(const Params& p, Work work, const f32* parts, f32 start) {
        int width = output_panels(p) * PANEL;
        _Pragma("unroll 1") for (u32 item = threadIdx.x * 4; item < u32(work.rows * width); item += blockDim.x * 4) {
            int index = item / width;
            i64 column = i64(blockIdx.x % p.column_tiles) * width + item % width;
            if (column >= p.epilogue.columns) continue;
            auto total = [&](int first) {
                Four four = Four::of([&](int) { return start; });
                _Pragma("unroll 1") for (u32 split = 0; split < p.teams.splits; split++) {
                    Four part = load<true>(parts + (split * p.teams.rows + index) * sums_pitch(p) + first + item % width, 4);
                    four = Four::of([&](int i) { return four[i] + part[i]; });
                }
                return four;
            };
            Four gates = total(0);
            Four ups = p.epilogue.gated ? total(width) : Four{};
            u64 to = p.scatters ? slot_of(p.input, work.first + index) : work.first + index;
            // So few sums are stored for each that is computed that the form for any alignment will do.
            if constexpr (!SAME<V, i8>) finish_as<false, V>(p.epilogue, work.group, to, column, gates, ups);
            else if (p.narrow_dtype == F16) finish_as<false, f16>(p.epilogue, work.group, to, column, gates, ups);
            else finish_as<false, bf16>(p.epilogue, work.group, to, column, gates, ups);
        }
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        Work work = find_work<ROWS>(p.input, blockIdx.x / p.column_tiles);
        if (work.rows <= 0) return;
        if (threadIdx.x == 0) shared.work = work;
        Share share = {int(team() % p.teams.panels), int(team() / p.teams.panels)};
        Sums sums[TILES] = {};
        auto header = [&]() -> const HeaderCheck& { return fresh_lane() < HEADER_WORDS ? p.header : p.up_header; };
        u32 header_word = team() == 0 ? read_header_word(header()) : 0;
        if (work.group >= 0) sweep(p, work, share, shared, sums);
        bool damaged = team() == 0 && is_damaged(header(), header_word);

        f32* parts = reinterpret_cast<f32*>(&shared + 1);
        OW_UNROLL
        for (int i = 0; i < 2 * TILES; i++) {
            int index = i / 2 * TILE_ROWS + 2 * row_pair() + i % 2;
            f32* to = parts + (share.split * p.teams.rows + index) * sums_pitch(p) + share.panel * PANEL + 2 * channel_pair();
            if (index < work.rows) store<true>(to, 2, Pack<f32, 2>::of([&](int side) { return sums[i / 2][2 * side + i % 2]; }));
        }
        damaged = __syncthreads_or(damaged);
        finish_tile(p, shared.work, parts, damaged ? NOT_A_NUMBER : shared.work.first_sum());
    }
};

template <class Pick>
Entry* with_values(u32 dtype, Pick pick) {
    return dtype == I8 ? pick(i8()) : with_float(dtype, pick);
}

}  // namespace

// The dtype of both is that of the prepared values.
OW_KERNEL(prepare_rows) {
    return with_values(dtype, [](auto zero) { return entry<Prepare<decltype(zero), 0>>(); });
}

OW_KERNEL(quantised_product) {
    return with_values(dtype, [&](auto zero) {
        using V = decltype(zero);
        return variant_entry<Quantised, V, OW_PTX && !SAME<V, f32> ? 3 : 2>(variant);
    });
}
