// Mamba2's selective scan, as a rule of `scan.cuh`. A lane has N columns of the state.
#include <ow/activations.cuh>

#include "scan.cuh"

namespace {

template <int N>
struct Mamba2 {
    using Params = Mamba2Params;
    using RuleState = State<N, true>;

    struct Loaded {
        LoadedRow<N> b, c;
        AnyFloat dt;

        OW_DEVICE void load(const Params& p, u32 token, u32 head) {
            u32 group_of_head = head / p.scan.heads_of_group;
            b.load(p.b, token, group_of_head, p.scan.depth);
            c.load(p.c, token, group_of_head, p.scan.depth);
            dt = load_number(p.dt, token, head);
        }
    };

    struct Prepared {
        SharedRow<N> b, c;
        f32 step, decay;
    };

    const Params& p;
    // Those of the head.
    f32 a, d, dt_bias;

    OW_DEVICE Mamba2(const Params& p, u32 head)
        : p(p), a(-expf(number_at(p.a_log, head))), d(number_at(p.d, head)), dt_bias(number_at(p.dt_bias, head)) {}

    OW_DEVICE void prepare_row(const LoadedRow<N>& loaded, SharedRow<N>& to) const {
        f32 values[N];
        loaded.widen_to(values, p.b.dtype);
        to.write([&](int i) { return values[i]; });
    }

    OW_DEVICE void prepare(const Loaded& loaded, Prepared& to) const {
        prepare_row(loaded.b, to.b);
        prepare_row(loaded.c, to.c);
        if (group_lane() != 0) return;
        f32 step = clamped(softplus(loaded.dt.widened(p.dt.dtype) + dt_bias), p.dt_min, p.dt_max);
        to.step = step;
        to.decay = expf(a * step);
    }

    OW_DEVICE Quad advance(const Prepared& token, const Quad& x, RuleState& state) const {
        f32 b[N], c[N];
        token.b.read(b);
        token.c.read(c);
        Quad inputs = Quad::of([&](int feature) { return token.step * x[feature]; });
        state.update([&](int feature, int i, f32 element) { return fmaf(token.decay, element, inputs[feature] * b[i]); });
        return state.times(c);
    }

    OW_DEVICE f32 finish(f32 sum, f32 x) const { return p.d.data ? fmaf(d, x, sum) : sum; }
};

}  // namespace

OW_KERNEL(mamba2_scan) { return scan_entry<Mamba2>(variant); }
