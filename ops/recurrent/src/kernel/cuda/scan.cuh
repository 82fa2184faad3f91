// The loop over tokens that the delta rule and Mamba2 share. A block takes SCAN_FEATURES of one head through one
// sequence, with their state in registers. Decoding is the same code, so it gives the same bits.
//
// Tokens go in *chunks*, with one for each group of lanes. A group loads its token while the chunk before is computed,
// prepares it in shared memory, and afterwards adds up the lanes' shares of its results. A `Rule` has:
//
//   Params     with a member `scan`
//   RuleState  its `State`
//   Loaded     a lane's share of a token, with `load(params, token, head)`, which should not wait for memory
//   Prepared   a token in shared memory
//   prepare    turns the one into the other. The whole team calls it
//   advance    takes the state through a token, and returns this lane's share of the results
//   finish     gives an output, from the sum of those shares and the value at its place
#pragma once

#include "batch.cuh"
#include "state.cuh"

template <class Rule>
struct Scan {
    using Params = typename Rule::Params;
    // The features of a token that one lane loads and stores.
    static constexpr int OWN = SCAN_FEATURES / GROUP_LANES;
    // The deepest state leaves registers for one block fewer.
    static constexpr int STATE_REGISTERS = sizeof(typename Rule::RuleState) / sizeof(f32);
    static constexpr int THREADS = SCAN_THREADS, BLOCKS = STATE_REGISTERS > 32 ? 2 : 3;

    struct Token {
        typename Rule::Prepared prepared;
        alignas(Quad) f32 values[SCAN_FEATURES];
        // A row is a vector longer than it need be, so that the lanes write to different banks.
        alignas(Quad) f32 shares[GROUP_LANES][SCAN_FEATURES + QUAD];
        i32 slot;
    };

    struct Shared {
        Token tokens[GROUPS];
    };

    static OW_DEVICE void run(const Params& params, Shared& shared) {
        const ScanParams& p = params.scan;
        Quotient part = divide(blockIdx.x, div_ceil<u32>(p.features, SCAN_FEATURES));
        Quotient place = divide(part.whole, p.heads);
        Sequence sequence = Sequences(p.batch)[place.whole];
        u32 head = place.rest;
        u32 end = sequence.start + sequence.len;
        i32 state_feature = part.rest * SCAN_FEATURES + group() * QUAD;
        i32 own_feature = part.rest * SCAN_FEATURES + group_lane() * OWN;

        auto write_results = [&](u32 token, const f32 (&results)[OWN]) {
            u8* to = address(p.out, token, head, own_feature);
            AnyPack<OWN>::narrowed(p.out.dtype, results).store(to, p.out.dtype, p.out.strides[2], p.features - own_feature);
        };
        if (place.whole == p.batch.sequences) {
            const f32 zeros[OWN] = {};
            for (u32 token = sequence.start + group(); token < end; token += GROUPS) write_results(token, zeros);
            return;
        }

        typename Rule::RuleState state;
        if (sequence.initial_slot != NO_SLOT && !sequence.is_poisoned) state.load(p, sequence.initial_slot, head, state_feature);
        else state.update([&](int, int, f32) { return sequence.is_poisoned ? NOT_A_NUMBER : 0; });

        typename Rule::Loaded loaded = {};
        AnyPack<OWN> loaded_values = {};
        i64 loaded_slot = NO_SLOT;
        // A team's groups work together, so one that has no token repeats the last.
        auto team_has_token = [&](u32 first) { return first + team() * (LANES / GROUP_LANES) < end; };
        auto load_chunk = [&](u32 first) {
            if (!team_has_token(first)) return;
            u32 token = least(first + group(), end - 1);
            loaded.load(params, token, head);
            const u8* from = address(p.values, token, head, own_feature);
            loaded_values = AnyPack<OWN>::load(from, p.values.dtype, p.values.strides[2], p.features - own_feature);
            loaded_slot = token_slot_entry(p.batch, token);
        };
        load_chunk(sequence.start);
        Rule rule(params, head);

        Token& own = shared.tokens[group()];
        for (u32 first = sequence.start; first < end; first += GROUPS) {
            f32 values[OWN];
            loaded_values.widen_to(values, p.values.dtype);
            if (team_has_token(first)) {
                rule.prepare(loaded, own.prepared);
                OW_UNROLL
                for (int i = 0; i < OWN; i++) own.values[group_lane() * OWN + i] = values[i];
                if (group_lane() == 0) own.slot = slot_or_none(p.batch, loaded_slot);
            }
            __syncthreads();
            load_chunk(first + GROUPS);

            _Pragma("unroll 1") for (u32 i = 0; i < least<u32>(GROUPS, end - first); i++) {
                Token& token = shared.tokens[i];
                i32 slot = token.slot;
                Quad of_group = load<true>(token.values + group() * QUAD, QUAD);
                store<true>(token.shares[group_lane()] + group() * QUAD, QUAD, rule.advance(token.prepared, of_group, state));
                if (slot != NO_SLOT) state.store(p, slot, head, state_feature);
            }
            __syncthreads();

            if (first + group() >= end) continue;
            f32 results[OWN] = {};
            OW_UNROLL
            for (const auto& of_lane : own.shares) {
                auto share = load<true, OWN>(of_lane + group_lane() * OWN, OWN);
                OW_UNROLL
                for (int i = 0; i < OWN; i++) results[i] += share[i];
            }
            OW_UNROLL
            for (int i = 0; i < OWN; i++) results[i] = rule.finish(results[i], values[i]);
            write_results(first + group(), results);
        }
        if (sequence.final_slot != NO_SLOT) state.store(p, sequence.final_slot, head, state_feature);
    }
};

// The dtype is a parameter. Each variant doubles the elements that a lane has along the depth.
template <template <int> class Rule>
Entry* scan_entry(u32 variant) {
    Entry* entries[SCAN_VARIANTS] = {entry<Scan<Rule<QUAD>>>(), entry<Scan<Rule<2 * QUAD>>>(), entry<Scan<Rule<4 * QUAD>>>()};
    return variant < SCAN_VARIANTS ? entries[variant] : nullptr;
}
