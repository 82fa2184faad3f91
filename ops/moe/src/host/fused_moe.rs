use opwright_core::{
    DType, Draw, Error, ErrorKind, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, ensure, expect,
    operator,
};
use opwright_gemm::{Activation, UpWeights, WeightShape};

use crate::{kernel, tiling};

operator! {
    /// A whole layer of experts: each token goes through its experts, and their results are
    /// summed with its weights.
    ///
    /// The tokens are never permuted. The first product gathers its rows as it loads them, and the
    /// second adds into each token's f32 sum, in the order of the experts. The weights of an expert with
    /// no tokens are not read. The gated intermediate may be rounded to x's dtype.
    /// Rows of f32 may multiply weights of f16 or bf16, as in `linear`.
    ///
    /// An expert is a `gated_ffn`, or without a gate an `ffn`. A shared expert takes every token. It has the form
    /// of the others, but a width of its own and no biases. Only the CPU takes it, or a range of the experts. An NPU
    /// takes none of the options after `activation`.
    pub fn fused_moe -> FusedMoe, FUSED_MOE;
    formula: "out[t] = shared_weights[t] * shared_expert(x[t]) + sum over j of weights[t, j] * expert[ids[t, j]](x[t])",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[E, 2I, H]` of x's dtype, or of any if that is f32, the gate's rows first, with any strides,
        /// or packed. With `up`, it holds the gates alone: `[E, I, H]`.
        gate_up: tensor(WEIGHT),
        /// `[E, H, I]`, likewise.
        down: tensor(WEIGHT),
        /// `[T, k]`: the experts of each token, or -1 for an empty slot.
        ids: tensor(INDEX),
        /// `[T, k]`, of x's dtype or f32. Those of empty slots are ignored.
        weights: tensor(FLOAT),
    }
    optional {
        /// The function of the gate, or without one of the up projection.
        activation: value(Activation) = Activation::Silu,
        /// `[E, I, H]`, for gates and up projections that are kept apart. Each of the two may be plain,
        /// or packed in a format of its own.
        up: tensor(WEIGHT),
        /// `[E, 2I]`, of x's dtype or f32, in the order of gate_up's rows. With `up`, it still holds both halves.
        gate_up_bias: tensor(FLOAT),
        /// `[E, H]`, of x's dtype or f32. It is added before the routing weight applies.
        down_bias: tensor(FLOAT),
        /// The most that the gate may be, and the up projection's magnitude.
        limit: value(f64),
        /// Added to the up projection, after the limit.
        up_offset: value(f64),
        /// With SiLU, makes the function `g * sigmoid(alpha * g)`. It is from 1e-6 to 1e6.
        alpha: value(f64),
        /// Whether gate_up has a gate's row and its up row by turns, as GPT-OSS does.
        interleaved: value(bool) = false,
        /// Without a gate, gate_up is the up projection alone: `[E, I, H]`, and its bias `[E, I]`.
        gated: value(bool) = true,
        /// The shared expert's gate_up: `[2S, H]`, or `[S, H]` with `shared_up` or without a gate.
        shared_gate_up: tensor(WEIGHT),
        /// `[H, S]`.
        shared_down: tensor(WEIGHT),
        /// `[T]`, of x's dtype or f32: each token's weight for the shared expert. Without it, 1.
        shared_weights: tensor(FLOAT),
        /// `[S, H]`, if the shared expert's gate and up projection are kept apart.
        shared_up: tensor(WEIGHT),
        /// For expert parallelism: how many experts the ids choose among. The weights are then those of E of
        /// them, and the slots of the others count as empty. By default it is `first_expert + E`.
        experts: value(usize),
        /// The id of the first expert in the weights.
        first_expert: value(usize) = 0,
    }
    outputs {
        /// `[T, H]`.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::fused_moe::fused_moe,
    cpu: kernel::cpu::fused_moe::run,
    cuda: tiling::cuda::fused_moe => kernel::cuda::fused_moe,
    ascend: tiling::ascend::fused_moe => kernel::ascend::fused_moe,
    reference: kernel::reference::fused_moe::fused_moe,
    samples: samples,
}

/// The weights of the routed experts or of the shared one, or their shapes.
#[derive(Clone, Copy)]
pub(crate) struct Projections<W> {
    pub(crate) up: UpWeights<W>,
    pub(crate) down: W,
}

impl<T: Copy> FusedMoe<T> {
    /// `open` is given each weight's name.
    pub(crate) fn routed<W: Copy>(
        &self,
        open: impl Fn(&'static str, T) -> Result<W>,
    ) -> Result<Projections<W>> {
        let up = UpWeights::gated(self.gate_up, self.up, &open)?.arranged(self.gated, self.interleaved)?;
        Ok(Projections { up, down: open("down", self.down)? })
    }

    /// Likewise, if there is a shared expert.
    pub(crate) fn shared<W: Copy>(
        &self,
        open: impl Fn(&str, T) -> Result<W>,
    ) -> Result<Option<Projections<W>>> {
        let (Some(gate_up), Some(down)) = (self.shared_gate_up, self.shared_down) else { return Ok(None) };
        let first = open("shared_gate_up", gate_up)?;
        let up = match self.shared_up {
            Some(up) => UpWeights::Separate { gate: first, up: open("shared_up", up)? },
            None => UpWeights::Stacked(first),
        };
        Ok(Some(Projections {
            up: up.arranged(self.gated, self.interleaved)?,
            down: open("shared_down", down)?,
        }))
    }
}

impl FusedMoe<Layout> {
    /// Refuses the options that an NPU has no kernel for.
    pub(crate) fn expect_basic(&self, device: &str) -> Result<()> {
        UpWeights::expect_stacked(self.up, device)?;
        let options = [
            ("gate_up_bias", self.gate_up_bias.is_some()),
            ("down_bias", self.down_bias.is_some()),
            ("limit", self.limit.is_some()),
            ("up_offset", self.up_offset.is_some()),
            ("alpha", self.alpha.is_some()),
            ("interleaved", self.interleaved),
            ("gated", !self.gated),
        ];
        expect::only_on_cpu(&options, device)?;
        self.expect_all_routed(device)
    }

    /// Refuses a shared expert and a range of the experts, which only the CPU takes.
    pub(crate) fn expect_all_routed(&self, device: &str) -> Result<()> {
        let options = [
            ("shared_gate_up", self.shared_gate_up.is_some()),
            ("experts", self.experts.is_some()),
            ("first_expert", self.first_expert != 0),
        ];
        expect::only_on_cpu(&options, device)
    }

    fn check_shared(&self, [tokens, hidden]: [usize; 2]) -> Result<()> {
        let x = &self.x;
        let others = [self.shared_down, self.shared_weights, self.shared_up];
        let Some(gate_up) = &self.shared_gate_up else {
            let expected = "a weight, as other arguments describe a shared expert";
            ensure!(others.iter().all(Option::is_none), Missing, "shared_gate_up", expected, "none");
            return Ok(());
        };
        let Some(down) = &self.shared_down else {
            return Err(Error::new(
                ErrorKind::Missing,
                "shared_down",
                "a weight, as there is a shared_gate_up",
                "none",
            ));
        };
        let first = WeightShape::matrix("shared_gate_up", gate_up, x)?;
        let inner = match &self.shared_up {
            Some(up) => {
                let up = WeightShape::matrix("shared_up", up, x)?;
                let expected = || format!("the shape [{}, {hidden}] of shared_gate_up", first.columns);
                ensure!(up.columns == first.columns, Shape, "shared_up", expected(), up);
                first.columns
            }
            None if self.gated => first.gated_columns("shared_gate_up")?,
            None => first.columns,
        };
        let down = WeightShape::matrix("shared_down", down, &x.with_width(inner)?)?;
        ensure!(down.columns == hidden, Shape, "shared_down", format!("the shape [{hidden}, {inner}]"), down);
        self.shared(|name, weight| WeightShape::new(name, &weight))?;
        let check = |weights| expect::parameter("shared_weights", weights, x.dtype(), &[tokens]);
        self.shared_weights.iter().try_for_each(check)
    }
}

fn infer(args: &FusedMoe<Layout>) -> Result<[Layout; 1]> {
    let FusedMoe { x, gate_up, down, ids, weights, up, gate_up_bias, down_bias, .. } = args;
    let [tokens, hidden] = expect::axes("x", x, ["T", "H"])?;
    let up = UpWeights::gated(gate_up, up.as_ref(), |name, weight| WeightShape::stack(name, weight, x))?;
    let up = up.arranged(args.gated, args.interleaved)?;
    let gate_up = up.first();
    let inner = up.hidden_columns()?;
    let down = WeightShape::stack("down", down, &x.with_width(inner)?)?;
    let expected = [gate_up.groups, hidden, inner];
    ensure!(
        [down.groups, down.columns, down.inner] == expected,
        Shape,
        "down",
        format!("the shape {expected:?}"),
        down
    );
    ensure!(i32::try_from(gate_up.groups).is_ok(), Shape, "gate_up", "fewer than 2^31 experts", gate_up);
    let end = args.first_expert.saturating_add(gate_up.groups);
    ensure!(i32::try_from(end).is_ok(), Value, "first_expert", "ids below 2^31", args.first_expert);
    if let Some(experts) = args.experts {
        let fits = experts >= end && i32::try_from(experts).is_ok();
        ensure!(
            fits,
            Value,
            "experts",
            format!("at least first_expert + E = {end}, and below 2^31"),
            experts
        );
    }
    let [_, k] = expect::axes("ids", ids, ["T", "k"])?;
    expect::shape("ids", ids, &[tokens, k])?;
    expect::parameter("weights", weights, x.dtype(), &[tokens, k])?;
    for (name, bias, columns) in
        [("gate_up_bias", gate_up_bias, up.columns()), ("down_bias", down_bias, hidden)]
    {
        bias.iter().try_for_each(|bias| expect::parameter(name, bias, x.dtype(), &[down.groups, columns]))?;
    }
    let is_clamped = args.limit.or(args.up_offset).or(args.alpha).is_some();
    ensure!(
        args.gated || !is_clamped,
        Value,
        "gated",
        "true with a limit, an up_offset or an alpha",
        args.gated
    );
    expect::clamp(args.activation.name(), args.limit, args.up_offset, args.alpha)?;
    args.check_shared([tokens, hidden])?;
    Ok([x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<FusedMoe<Tensor>> {
    // T, H, I, k and E. In the last two, experts have rows enough for every route and for two blocks.
    let problems = [
        [0, 8, 4, 2, 4],
        [3, 5, 4, 0, 2],
        [2, 5, 0, 1, 2],
        [2, 3, 4, 2, 0],
        [1, 1, 1, 1, 1],
        [1, 130, 48, 4, 9],
        // Every block format fits the weights up, and then the weight down.
        [2, 256, 3, 2, 2],
        [3, 4, 256, 2, 2],
        [5, 33, 17, 3, 6],
        [23, 70, 32, 2, 5],
        [85, 18, 7, 2, 2],
    ];
    let mut cases = Vec::new();
    if draw.dtype != DType::F32 {
        for tokens in [2, 60] {
            let [x, weights] =
                [18, 2].map(|width| draw.tensor(DType::F32, &[tokens, width], |draw, _| draw.number()));
            let ids = draw.integers(DType::I32, &[tokens, 2], 0..2);
            cases.push(FusedMoe::new(x, draw.floats(&[2, 14, 18]), draw.floats(&[2, 18, 7]), ids, weights));
        }
    }
    for ([tokens, hidden, inner, k, experts], &activation) in
        problems.into_iter().zip(Activation::ALL.iter().cycle())
    {
        let mut case = |first_rows: usize| {
            // Ids may repeat within a token, and some slots are empty.
            let ids: Vec<_> = (0..tokens * k).map(|_| draw.below(experts + 1) as i64 - 1).collect();
            let (gate_up, down) =
                (draw.floats(&[experts, first_rows, hidden]), draw.floats(&[experts, hidden, inner]));
            let (ids, weights) = (draw.indices(&[tokens, k], &ids), draw.parameter(&[tokens, k]));
            FusedMoe::new(draw.floats(&[tokens, hidden]), gate_up, down, ids, weights).activation(activation)
        };
        cases.push(case(2 * inner));
        // Separate gates: with no hidden columns or no experts, and with few rows and many.
        if [2, 5, 85].contains(&tokens) {
            cases.push(case(inner).up(draw.floats(&[experts, inner, hidden])));
        }
    }
    // Two of five experts are local: the first, the middle or the last.
    for (tokens, first, experts) in [(1, 0, Some(5)), (23, 2, Some(5)), (6, 3, None)] {
        let (gate_up, down) = (draw.floats(&[2, 14, 18]), draw.floats(&[2, 18, 7]));
        let (ids, weights) = (draw.integers(DType::I32, &[tokens, 3], -1..5), draw.parameter(&[tokens, 3]));
        let case = FusedMoe::new(draw.floats(&[tokens, 18]), gate_up, down, ids, weights);
        cases.push(case.experts(experts).first_expert(first));
    }
    cases.extend(samples_of_other_forms(draw));
    cases
}

/// Biases, clamps and a shared expert, with each arrangement of the weights up.
fn samples_of_other_forms(draw: &mut Draw) -> Vec<FusedMoe<Tensor>> {
    // T, H, I and S. The hidden rows end inside a vector, and inside the second of a pair.
    let problems = [[2, 5, 0, 3], [1, 32, 140, 32], [5, 33, 13, 0], [70, 18, 21, 9]];
    let (k, experts) = (2, 2);
    let mut cases = Vec::new();
    for [tokens, hidden, inner, shared] in problems {
        use UpWeights::{Interleaved, Separate, Stacked, Ungated};
        for form in [Stacked(()), Interleaved(()), Separate { gate: (), up: () }, Ungated(())] {
            let is_gated = !matches!(form, Ungated(()));
            let is_apart = matches!(form, Separate { .. });
            let halves = if is_gated && !is_apart { 2 } else { 1 };
            let ids = draw.integers(DType::I32, &[tokens, k], -1..experts as i64);
            let gate_up = draw.floats(&[experts, halves * inner, hidden]);
            let down = draw.floats(&[experts, hidden, inner]);
            let mut case = FusedMoe::new(
                draw.floats(&[tokens, hidden]),
                gate_up,
                down,
                ids,
                draw.parameter(&[tokens, k]),
            )
            .gated(is_gated)
            .interleaved(matches!(form, Interleaved(())))
            .activation(if is_gated { Activation::Silu } else { Activation::Relu2 })
            .gate_up_bias(draw.parameter(&[experts, if is_gated { 2 * inner } else { inner }]))
            .down_bias(draw.parameter(&[experts, hidden]))
            .alpha(is_gated.then_some(1.702))
            .limit(is_gated.then_some(1.3))
            .up_offset(is_gated.then_some(1.0))
            .shared_gate_up(draw.floats(&[halves * shared, hidden]))
            .shared_down(draw.floats(&[hidden, shared]));
            case.up = is_apart.then(|| draw.floats(&[experts, inner, hidden]));
            case.shared_up = is_apart.then(|| draw.floats(&[shared, hidden]));
            case.shared_weights = (halves == 2).then(|| draw.parameter(&[tokens]));
            cases.push(case);
        }
    }
    cases
}
