// Rows of a weight as floats, for `embedding` and `unpack`. A row that cannot be had is NaN.
#include "quantised/codes.cuh"
#include "quantised/scales.cuh"

namespace {

// The weight's row that an output row takes, counted through all groups, or -1 after a bad id.
OW_DEVICE i64 picked_row(const LookupParams& p, u64 index) {
    if (!p.ids.data) return index;
    Quotient at = divide(index, p.ids_width);
    i64 id = index_at(p.ids, at.whole, at.rest);
    if (u64(id) < p.columns) return id;
    if (threadIdx.x == 0) report(p.bad_id, id);
    return -1;
}

// Where a row of the weight is.
struct Place {
    i64 group, panel;
    int channel;
};

OW_DEVICE Place place_of(const LookupParams& p, u64 row) {
    Quotient at = divide(row, p.columns);
    return {i64(at.whole), i64(at.whole * div_ceil<u64>(p.columns, PANEL) + at.rest / PANEL), int(at.rest % PANEL)};
}

// The blocks that share a row, of which each takes so many values. Even an empty row has its id checked.
OW_DEVICE u64 row_blocks(const LookupParams& p, int values) { return greatest<u64>(div_ceil<u64>(p.inner, values), 1); }

// A plain table, or packed floats. If WHOLE, rows are whole vectors of T, and a thread copies one.
template <class T, int WHOLE>
struct Floats : Independent {
    using Params = LookupParams;
    static constexpr int THREADS = ELEMENT_THREADS, N = WHOLE ? VECTOR<T> : 1;

    // Between equal types it keeps every bit.
    template <class Stored>
    static OW_DEVICE T convert(const u8* from) {
        Stored value;
        if constexpr (SAME<Stored, f32>) value = __uint_as_float(read_unaligned<u32>(from));
        else value = Stored{read_unaligned<u16>(from)};
        if constexpr (SAME<Stored, T>) return value;
        else return narrow<T>(widen(value));
    }

    static OW_DEVICE void run(const Params& p, Shared&) {
        Quotient at = divide(blockIdx.x, row_blocks(p, THREADS * N));
        i64 picked = picked_row(p, at.whole);
        bool is_bad = votes(is_damaged(p.header, read_header_word(p.header))) || picked < 0;
        i64 k = (at.rest * THREADS + threadIdx.x) * N;
        if (k >= p.inner) return;
        T* to = row<T>(p.out, at.whole) + k;
        if (is_bad) return Pack<T>::of([](int) { return NOT_A_NUMBER; }).scatter(to, N);
        Place place = place_of(p, picked);
        const u8* from = reinterpret_cast<const u8*>(p.weight) + place.panel * p.panel_stride + place.channel * p.channel_stride +
                         k / 2 * p.pair_stride + k % 2 * p.odd_stride;
        if constexpr (WHOLE) store<true>(to, N, read_at<Pack<T>>(from));
        else *to = p.dtype == F32 ? convert<f32>(from) : p.dtype == F16 ? convert<f16>(from) : convert<bf16>(from);
    }
};

// A block is one team, with one superblock of a panel. It writes the channel that an id names, or else all of them.
template <class T, int>
struct Codes {
    using Params = LookupParams;
    static constexpr int THREADS = LANES, BLOCKS = 16;

    struct Shared {
        alignas(16) u8 superblock[MOST_SUPERBLOCK_BYTES];
        GroupScale scales[2 * SUPERBLOCK_BLOCKS][PANEL];
    };

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        const PackedFormat& format = p.format;
        Quotient at = divide(blockIdx.x, row_blocks(p, SUPERBLOCK));
        u64 first_row = at.whole;
        int rows = 1;
        if (!p.ids.data) {
            Quotient panel = divide(at.whole, div_ceil<u64>(p.columns, PANEL));
            first_row = panel.whole * p.columns + panel.rest * PANEL;
            rows = least<u64>(PANEL, p.columns - panel.rest * PANEL);
        }
        i64 picked = picked_row(p, first_row);
        bool is_bad = votes(is_damaged(p.header, read_header_word(p.header))) || picked < 0;
        i64 first = at.rest * SUPERBLOCK;
        int values = least<i64>(SUPERBLOCK, p.inner - first);
        if (is_bad || values == 0) {
            for (int i = 0; i < rows; i++) {
                for (int k = lane(); k < values; k += LANES) row<T>(p.out, first_row + i)[first + k] = narrow<T>(NOT_A_NUMBER);
            }
            return;
        }

        Place place = place_of(p, picked);
        const u8* panel = reinterpret_cast<const u8*>(p.weight) + place.panel * format.layout.panel_bytes;
        fetch_superblock(format.layout, panel, at.rest, shared.superblock);
        commit_fetches();
        await_fetches<0>();
        Superblock superblock(format.layout, shared.superblock, at.rest);
        read_scales(format, superblock, [&](int group, GroupScale found) { shared.scales[group][scale_channel()] = found; });
        sync_team();
        _Pragma("unroll 1") for (int i = 0; i < rows; i++) {
            T* to = row<T>(p.out, first_row + i);
            _Pragma("unroll 1") for (int k = lane(); k < values; k += BLOCK) {
                f32 level = level_at(format, superblock.codes(format.layout, k / BLOCK), place.channel + i, lane());
                GroupScale own = shared.scales[(k << format.group_log) / BLOCK][place.channel + i];
                f32 value = format.has_zero_point ? own.scale * (level + own.shift - own.offset) : fmaf(own.scale, level, own.offset);
                to[permuted(p.order, place.group, p.inner, first + k)] = narrow<T>(value);
            }
        }
    }
};

}  // namespace

OW_KERNEL(look_up_floats) { return float_entry<Floats, 2>(dtype, variant); }

OW_KERNEL(look_up_codes) { return float_entry<Codes>(dtype, variant); }
