// The gated delta rule, as a rule of `scan.cuh`. A lane has N rows of the state.
#include "scan.cuh"

namespace {

template <int N>
struct DeltaRule {
    using Params = DeltaRuleParams;
    using RuleState = State<N, false>;

    struct Loaded {
        LoadedRow<N> query, key, g_of_rows;
        AnyFloat g_of_head, beta;

        OW_DEVICE void load(const Params& p, u32 token, u32 head) {
            u32 key_head = head / p.scan.heads_of_group;
            query.load(p.q, token, key_head, p.scan.depth);
            key.load(p.k, token, key_head, p.scan.depth);
            if (p.decays_by_row) g_of_rows.load(p.g, token, head, p.scan.depth);
            else g_of_head = load_number(p.g, token, head);
            beta = load_number(p.beta, token, head);
        }
    };

    struct Prepared {
        // The query is scaled.
        SharedRow<N> query, key, decay;
        f32 beta;
    };

    const Params& p;

    OW_DEVICE DeltaRule(const Params& p, u32) : p(p) {}

    OW_DEVICE void prepare_row(const LoadedRow<N>& loaded, f32 factor, SharedRow<N>& to) const {
        f32 values[N];
        loaded.widen_to(values, p.q.dtype);
        if (p.normalize) {
            f32 squares = 0;
            OW_UNROLL
            for (f32 value : values) squares = fmaf(value, value, squares);
            factor /= sqrtf(sum_over_lanes<GROUP_LANES>(squares) + 1e-6f);
        }
        to.write([&](int i) { return values[i] * factor; });
    }

    OW_DEVICE void prepare(const Loaded& loaded, Prepared& to) const {
        prepare_row(loaded.query, p.scale, to.query);
        prepare_row(loaded.key, 1, to.key);
        if (p.decays_by_row) {
            f32 g[N];
            loaded.g_of_rows.widen_to(g, p.g.dtype);
            to.decay.write([&](int i) { return expf(g[i]); });
        } else {
            f32 decay = expf(loaded.g_of_head.widened(p.g.dtype));
            to.decay.write([&](int) { return decay; });
        }
        if (group_lane() == 0) to.beta = loaded.beta.widened(p.beta.dtype);
    }

    OW_DEVICE Quad advance(const Prepared& token, const Quad& values, RuleState& state) const {
        f32 decay[N], key[N], query[N];
        token.decay.read(decay);
        token.key.read(key);
        token.query.read(query);
        state.update([&](int, int i, f32 element) { return element * decay[i]; });
        Quad recalled = state.times(key);
        Quad deltas = Quad::of([&](int feature) {
            return token.beta * (values[feature] - sum_over_lanes<GROUP_LANES>(recalled[feature]));
        });
        state.update([&](int feature, int i, f32 element) { return fmaf(key[i], deltas[feature], element); });
        return state.times(query);
    }

    OW_DEVICE f32 finish(f32 sum, f32) const { return sum; }
};

}  // namespace

OW_KERNEL(gated_delta_rule) { return scan_entry<DeltaRule>(variant); }
