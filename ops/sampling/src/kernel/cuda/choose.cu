// Chooses a row's token, with one block, from the summaries of its segments.
//
// `top_k` and `top_p` each find the least key that they keep by radix selection, over counts or over weights. The draw
// then picks a segment by its mass, and a token within it. Each of these passes has a *floor*, a key below which no
// token matters, and reads only the segments whose best reaches it. Weights are summed in fixed point.
#include "segments.cuh"
#include "tally.cuh"

namespace {

// No tensor takes it for an index, as one might take -1.
constexpr i32 NO_TOKEN = INT32_MIN;
constexpr u32 RADIX_BINS = 2048;
// A weight of 1 in fixed point. The longest row's mass is at most 2^62, and rounding adds at most 2^-22 to its weights.
constexpr f32 UNIT_MASS = u64(1) << 42;
static_assert(RADIX_BINS <= MOST_SEGMENTS && MOST_SEGMENTS * SEGMENT <= 1 << 20);

// Rounds up, so that a segment with a mass has a token with one.
OW_DEVICE u64 fixed_point(f32 weight) { return u64(ceilf(weight * UNIT_MASS)); }

// `whole * share / 2^32`, rounded down.
OW_DEVICE u64 part_of(u64 whole, u32 share) { return (whole >> 32) * share + (u64(u32(whole)) * share >> 32); }

struct ChooseShared {
    Tally<MOST_SEGMENTS> tally;
    // The key of each segment's best.
    u32 maxima[MOST_SEGMENTS];
    Best best_of_team[LANES];
    u32 located;
};

// Where a running sum over descending keys passes a position.
struct Cut {
    u32 key;
    // How far into the tokens with this key the position lies, and their whole amount.
    u64 offset, amount;
};

// The filters keep the tokens with a greater key, and those with this key up to this id.
struct LastKept {
    u32 key, id;
};

// A valid row. The whole block calls each function that reads it.
struct Sampler {
    const SampleParams& p;
    ChooseShared& shared;
    const u8* logits;
    const Summary* summaries;
    // The greatest key.
    u32 top;

    OW_DEVICE u64 mass_of(u32 key) const { return fixed_point(weight_of(p, key, top)); }

    // A floor for the tokens of this weight or more. It aims at half the weight, which covers any rounding.
    OW_DEVICE u32 floor_of(f32 weight) const {
        return key_of(fmaxf(fmaf(p.temperature, logf(weight / 2), logit_of(top)), LOWEST));
    }

    // Calls `visit(segment, tokens)` in one team for each segment that reaches the floor.
    template <class Visit>
    OW_DEVICE void each_segment(u32 floor, Visit visit) const {
        u32 teams = blockDim.x / LANES;
        for (u32 first = team(); first < p.segments; first += teams * LANES) {
            u32 own = first + lane() * teams;
            for (u32 wanted = votes(own < p.segments && shared.maxima[own] >= floor); wanted; wanted &= wanted - 1) {
                u32 segment = first + (__ffs(wanted) - 1) * teams;
                visit(segment, Tokens(p, logits, segment));
            }
        }
    }

    // Radix selection among the keys from `top` down to `floor`, each of which counts for `amount_of(key)`.
    // `each_key(floor, visit)` must visit at least those. `position_of` takes their total, and gives less.
    template <class EachKey, class Amount, class Position>
    OW_DEVICE Cut select(u32 floor, EachKey each_key, Amount amount_of, Position position_of) const {
        constexpr u32 BF16_ZERO_BITS = 16, F16_ZERO_BITS = 13;
        u32 zero_bits = p.logits.dtype == BF16 ? BF16_ZERO_BITS : p.logits.dtype == F16 ? F16_ZERO_BITS : 0;
        // The cut is at most `span` below this key. Digits are those of that distance, so a high floor saves passes.
        Cut cut = {top, 0, 0};
        u32 span = top - floor;
        for (bool is_first = true;; is_first = false) {
            u32 shift = zero_bits;
            while (span >> shift >= RADIX_BINS) shift++;
            u32 bins = (span >> shift) + 1;
            shared.tally.clear(bins);
            each_key(cut.key - span, [&](u32 key) {
                if (cut.key - key <= span) shared.tally.add((cut.key - key) >> shift, amount_of(key));
            });
            auto prefix = shared.tally.scan(bins);
            auto found = shared.tally.find(prefix, is_first ? position_of(prefix.total) : cut.offset);
            cut = {cut.key - (found.bin << shift), found.offset, found.amount};
            if (shift == zero_bits) return cut;
            span = least(span - (found.bin << shift), (1u << shift) - 1);
        }
    }

    template <class Amount, class Position>
    OW_DEVICE Cut select_token(u32 floor, Amount amount_of, Position position_of) const {
        auto each_key = [&](u32 lowest, auto visit) {
            each_segment(lowest, [&](u32, const Tokens& tokens) {
                OW_UNROLL
                for (u32 key : tokens.keys) visit(key);
            });
        };
        return select(floor, each_key, amount_of, position_of);
    }

    // The least key that `top_k` keeps.
    OW_DEVICE u32 top_k_floor() const {
        auto one = [](u32) { return u64(1); };
        auto kth = [&](u64 count) { return least<u64>(p.top_k, count) - 1; };
        u32 floor = key_of(LOWEST);
        if (p.top_k <= p.segments) {
            // k segments each have a key as great as this, so no lesser one is among the k greatest.
            auto each_maximum = [&](u32, auto visit) {
                for (u32 segment = threadIdx.x; segment < p.segments; segment += blockDim.x) visit(shared.maxima[segment]);
            };
            floor = greatest(floor, select(MASKED_KEY, each_maximum, one, kth).key);
        }
        return select_token(floor, one, kth).key;
    }

    // Gives each segment's bin its whole mass, with no read of the row.
    OW_DEVICE void tally_summaries() const {
        for (u32 segment = threadIdx.x; segment < p.segments; segment += blockDim.x) {
            u32 key = shared.maxima[segment];
            shared.tally.set(segment, key == MASKED_KEY ? 0 : fixed_point(summaries[segment].mass * weight_of(p, key, top)));
        }
    }

    // Gives each segment's bin the sum of `amount_of(key, id)`, which must be zero below the floor.
    template <class Amount>
    OW_DEVICE void tally_segments(u32 floor, Amount amount_of) const {
        shared.tally.clear(p.segments);
        each_segment(floor, [&](u32 segment, const Tokens& tokens) {
            u64 sum = 0;
            OW_UNROLL
            for (int i = 0; i < Tokens::COUNT; i++) sum += amount_of(tokens.keys[i], tokens.first_id + i);
            sum = wide_sum_over_lanes(sum);
            if (lane() == 0) shared.tally.set(segment, sum);
        });
    }

    // Once the segments are tallied: the id at which the running sum of the amounts passes `position_of(total)`.
    template <class Amount, class Position>
    OW_DEVICE u32 locate(Amount amount_of, Position position_of) const {
        auto prefix = shared.tally.scan(p.segments);
        auto found = shared.tally.find(prefix, position_of(prefix.total));
        if (team() == 0) {
            Tokens tokens(p, logits, found.bin);
            u64 amounts[Tokens::COUNT];
            u64 own = 0;
            OW_UNROLL
            for (int i = 0; i < Tokens::COUNT; i++) own += amounts[i] = amount_of(tokens.keys[i], tokens.first_id + i);
            u64 sum = wide_running_sum(own) - own;
            // A summary's mass was rounded in another way, and may be a little more than its tokens'.
            u64 position = least(found.offset, wide_from_lane(sum + own, LANES - 1) - 1);
            OW_UNROLL
            for (int i = 0; i < Tokens::COUNT; i++) {
                if (sum <= position && position < sum + amounts[i]) shared.located = tokens.first_id + i;
                sum += amounts[i];
            }
        }
        __syncthreads();
        return shared.located;
    }

    // Applies `top_p` to the tokens from the floor up.
    OW_DEVICE LastKept top_p_limit(u32 floor) const {
        u64 row_mass = 0;
        if (p.top_k == 0) {
            tally_summaries();
            row_mass = shared.tally.scan(p.segments).total;
            // Even if every token were this light, together they would fit in the share that is dropped.
            floor = floor_of(fmaxf(p.negligible_share * (f32(row_mass) / UNIT_MASS), p.min_p));
        }
        auto end_of_nucleus = [&](u64 mass) {
            u64 nucleus = part_of(p.top_k ? mass : row_mass, p.top_p);
            return least(greatest<u64>(nucleus, 1), mass) - 1;
        };
        Cut cut = select_token(floor, [&](u32 key) { return mass_of(key); }, end_of_nucleus);

        u64 mass_of_tie = mass_of(cut.key);
        if (cut.offset + mass_of_tie >= cut.amount) return {cut.key, p.vocabulary};
        auto if_tied = [&](u32 key, u32) { return key == cut.key ? mass_of_tie : 0; };
        tally_segments(cut.key, if_tied);
        return {cut.key, locate(if_tied, [&](u64) { return cut.offset; })};
    }

    OW_DEVICE u32 draw(f32 random) const {
        LastKept last = {p.top_k ? top_k_floor() : key_of(LOWEST), p.vocabulary};
        if (p.has_top_p) last = top_p_limit(last.key);
        auto if_kept = [&](u32 key, u32 id) -> u64 {
            if (key < last.key || (key == last.key && id > last.id)) return 0;
            f32 weight = weight_of(p, key, top);
            return weight < p.min_p ? 0 : fixed_point(weight);
        };
        if (p.top_k || p.has_top_p || p.min_p > 0) tally_segments(greatest(last.key, floor_of(p.min_p)), if_kept);
        else tally_summaries();
        return locate(if_kept, [&](u64 mass) { return part_of(mass, u32(random * 0x1p32f)); });
    }
};

struct Choose {
    using Params = SampleParams;
    using Shared = ChooseShared;
    static constexpr int THREADS = CHOOSE_THREADS, BLOCKS = 1;

    // Also fills the maxima.
    static OW_DEVICE Best best_of_row(const Params& p, Shared& shared, const Summary* summaries) {
        Best best = {};
        for (u32 segment = threadIdx.x; segment < p.segments; segment += blockDim.x) {
            Best of_segment = summaries[segment].best;
            shared.maxima[segment] = of_segment.key;
            best.include(of_segment);
        }
        best = best.over_lanes();
        if (lane() == 0) shared.best_of_team[team()] = best;
        __syncthreads();
        return (u32(lane()) < blockDim.x / LANES ? shared.best_of_team[lane()] : Best{}).over_lanes();
    }

    static OW_DEVICE void run(const Params& p, Shared& shared) {
        u64 index = blockIdx.x;
        Quotient place = divide(index, p.ids_width);
        f32 random = p.random.data ? row<f32>(p.random, place.whole)[place.rest] : 0;
        const Summary* summaries = reinterpret_cast<const Summary*>(p.summaries) + index * p.segments;
        Best best = best_of_row(p, shared, summaries);

        bool is_valid_random = random >= 0 && random < 1;
        i32 id = best.id;
        if (!is_valid_random || best.key == MASKED_KEY || best.key == INVALID_KEY) {
            if (threadIdx.x == 0) report(is_valid_random ? p.bad_logits : p.bad_random, index);
            id = NO_TOKEN;
        } else if (!p.greedy) {
            id = Sampler{p, shared, row<u8>(p.logits, index), summaries, best.key}.draw(random);
        }
        if (threadIdx.x == 0) row<i32>(p.ids, place.whole)[place.rest] = id;
    }
};

}  // namespace

OW_KERNEL(choose) { return entry<Choose>(); }
