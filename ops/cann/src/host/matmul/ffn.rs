use std::sync::Arc;

use ffn::variants::{Clamp, FfnTiling, Network, UpWeights};
use gmm::Activation;
use gmm::variants::PANEL;
use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64, U8};
use opwright_core::{Accepts, Hardware, Result, choice, ensure};

use super::groups::{Encoding, Groups};
use super::layer::{Layer, Parts};
use super::product::{Product, Weights};
use super::{BIAS, SCALE};
use crate::host::{
    FLOAT32, HALVES, HALVES_OR_I8, INT64, absent, or_scalar, present, selector, typed, unsupported,
    with_an_axis,
};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

const WEIGHT: Accepts = Accepts::dtypes(&[F16, Bf16, I8, U8]).any_strides().coded();

choice! {
    /// The function of the hidden row.
    #[allow(missing_docs, reason = "the operator describes them")]
    pub enum Function {
        Relu = "relu",
        Silu = "silu",
        Gelu = "gelu",
        FastGelu = "fastgelu",
        Geglu = "geglu",
        Swiglu = "swiglu",
        Reglu = "reglu",
    }
}

entry_points! {
    /// A feed-forward network, perhaps with experts that each own a run of the rows.
    ///
    /// With floats for x, a weight may be codes that stand for `(code + antiquantOffset) * antiquantScale`.
    /// Such a weight's elements, and the hidden row, may be rounded to x's dtype. Sums are always kept in f32
    /// or i32. `E?` is the axis of the experts, which is there exactly if their tokens are given.
    struct Ffn, FfnValues;
    formula: "y = activation(x @ weight1 + bias1) @ weight2 + bias2\n\
              for x of i8:\n  \
              h = activation((x @ weight1 + bias1) * deqScale1)\n  \
              y = (i8(h * scale + offset) @ weight2 + bias2) * deqScale2",
    versions {
        FFN = "aclnnFFN" in "aclnn_ffn.h", Version::without("token_tensor cumulative").bare();
        FFN_V2 = "aclnnFFNV2" in "aclnn_ffn_v2.h", Version::without("token_tensor").bare();
        FFN_V3 = "aclnnFFNV3" in "aclnn_ffn_v3.h", Version::without("token_array");
    }
    parameters {
        /// `[..., K1]`, with M rows.
        x "x": tensor(HALVES_OR_I8),
        /// `[E?, K1, N1]`, with any strides: of x's dtype, i8 or i4.
        weight1 "weight1": tensor(WEIGHT),
        /// `[E?, K2, K1]`, of the same dtype. K2 is N1, or half of it for a gated function.
        weight2 "weight2": tensor(WEIGHT),
        /// `[E]`: the rows of each expert, which add up to M.
        token_array "expertTokensOptional": value(Arc<[i64]>) = null,
        /// `[E]`: the rows of each expert, which add up to M.
        token_tensor "expertTokensOptional": tensor(INT64) = null,
        /// `[E?, N1]`: f16 for x of f16, f32 for bf16, i32 for i8.
        bias1 "bias1Optional": tensor(BIAS) = null,
        /// `[E?, K1]`, likewise.
        bias2 "bias2Optional": tensor(BIAS) = null,
        /// For x of i8: `[1]`, `[E]` or `[E?, K2]`.
        scale "scaleOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For x of i8: `[1]` or `[E]`.
        offset "offsetOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For x of i8: `[E?, N1]`. It is bf16 for y of bf16, and otherwise f32 or packed.
        deq_scale1 "deqScale1Optional": tensor(SCALE) = null,
        /// `[E?, K1]`, likewise.
        deq_scale2 "deqScale2Optional": tensor(SCALE) = null,
        /// `[E?, N1]`, or `[E?, Q, N1]` for Q equal runs of the weight's rows, of x's dtype.
        antiquant_scale1 "antiquantScale1Optional": tensor(HALVES) = null,
        /// The same for `weight2`.
        antiquant_scale2 "antiquantScale2Optional": tensor(HALVES) = null,
        /// Like the first scales. It is added to the codes.
        antiquant_offset1 "antiquantOffset1Optional": tensor(HALVES) = null,
        /// The same for `weight2`.
        antiquant_offset2 "antiquantOffset2Optional": tensor(HALVES) = null,
        /// `gelu` is the tanh form, and `fastgelu` is `h * sigmoid(1.702 h)`. The gated ones multiply the
        /// first half of the hidden row by the gelu, silu or relu of its second half.
        function "activation": value(Function),
        /// 0 or 1. It changes nothing.
        precision "innerPrecise": value(usize) = (0),
        /// Whether the experts' tokens are cumulative ends instead of counts.
        cumulative "tokensIndexFlag": value(bool) = (false),
        /// Of x's shape, and of its dtype unless that is i8. It may be x.
        y "y": output(HALVES.may_replace(&["x"])),
    }
    lower: ffn,
    reference: reference::ffn::ffn,
    samples: reference::ffn::samples,
}

impl Function {
    fn activation(self) -> Activation {
        match self {
            Self::Relu | Self::Reglu => Activation::Relu,
            Self::Silu | Self::Swiglu => Activation::Silu,
            Self::Gelu | Self::Geglu => Activation::GeluTanh,
            Self::FastGelu => Activation::QuickGelu,
        }
    }

    fn is_gated(self) -> bool {
        matches!(self, Self::Geglu | Self::Swiglu | Self::Reglu)
    }
}

impl<'a> Ffn<'a> {
    fn layers(&self, stacked: bool) -> Result<[Layer<'a>; 2]> {
        let (x, gated) = (self.x, self.function.is_gated());
        let up = Parts {
            stacked,
            weight: ("weight1", self.weight1),
            bias: ("bias1", self.bias1),
            scale: ("deq_scale1", self.deq_scale1),
            antiquant: [
                ("antiquant_scale1", self.antiquant_scale1),
                ("antiquant_offset1", self.antiquant_offset1),
            ],
        };
        let down = Parts {
            stacked,
            weight: ("weight2", self.weight2),
            bias: ("bias2", self.bias2),
            scale: ("deq_scale2", self.deq_scale2),
            antiquant: [
                ("antiquant_scale2", self.antiquant_scale2),
                ("antiquant_offset2", self.antiquant_offset2),
            ],
        };
        let bias_dtype = match x.dtype() {
            Bf16 => F32,
            I8 => I32,
            same => same,
        };
        for Parts { bias, scale, .. } in [&up, &down] {
            bias.1.iter().try_for_each(|tensor| typed(bias.0, tensor, &[bias_dtype], tensor.shape()))?;
            if x.dtype() == I8 {
                let (tensor, dtypes) = (
                    present(scale.0, scale.1, "for x of i8")?,
                    if self.y.dtype() == Bf16 { &[Bf16][..] } else { &[F32, I64] },
                );
                typed(scale.0, &tensor, dtypes, tensor.shape())?;
            }
        }
        typed("weight2", &self.weight2, &[self.weight1.dtype()], self.weight2.shape())?;
        let up = up.check(x.dtype(), x.width())?;
        ensure!(
            !gated || up.columns.is_multiple_of(2),
            Shape,
            "weight1",
            "an even N1, for a gated function",
            self.weight1
        );
        let is_whole = !(gated && up.tiled) || up.columns.is_multiple_of(2 * PANEL);
        ensure!(is_whole, Shape, "weight1", "tiles that each belong to one half", self.weight1);
        if x.dtype() == I8 && up.is_i4() {
            return Err(unsupported("weight1", "i8, like x", "i4"));
        }
        let down = down.check(x.dtype(), up.columns >> usize::from(gated))?;
        let expected = || format!("{} columns like x, and as many experts as weight1", x.width());
        ensure!(
            down.columns == x.width() && down.groups() == up.groups(),
            Shape,
            "weight2",
            expected(),
            self.weight2
        );
        Ok([up, down])
    }

    fn experts(&self, count: usize, steps: &mut Steps<'a>) -> Result<Option<Groups<'a>>> {
        let list = match (&self.token_array, self.token_tensor) {
            (Some(array), _) => {
                let copy = steps.scratch(I64, &[array.len()])?;
                steps.serial("copy the counts", [copy], |[copy]| {
                    copy.as_mut_slice().copy_from_slice(array);
                    Ok(())
                })?;
                let total = if self.cumulative {
                    array.last().copied()
                } else {
                    array.iter().try_fold(0i64, |sum, &rows| sum.checked_add(rows))
                };
                let rows = self.x.rows();
                ensure!(
                    total.unwrap_or(0) == rows as i64,
                    Value,
                    "token_array",
                    format!("{rows} rows in all"),
                    format!("{array:?}")
                );
                ("token_array", copy)
            }
            (None, Some(tensor)) => ("token_tensor", tensor),
            (None, None) => return Ok(None),
        };
        let encoding = if self.cumulative { Encoding::Ends } else { Encoding::Sizes };
        Groups::read(list, encoding, [count, self.x.rows()], true, steps).map(Some)
    }
}

fn ffn<'a>(args: &Ffn<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &Ffn { x, y, .. } = args;
    ensure!(x.rank() >= 2, Shape, "x", "at least two axes", x);
    selector("precision", args.precision, 1)?;
    let quantised = x.dtype() == I8;
    typed("y", &y, &[if quantised { y.dtype() } else { x.dtype() }], x.shape())?;
    let [up, down] = args.layers(args.token_array.is_some() || args.token_tensor.is_some())?;
    let groups = args.experts(up.groups(), steps)?;
    if quantised {
        let first = Product { x, weights: Weights::Stack(&up), groups };
        let second = Product {
            x: requantise(args, first, [up, down], steps)?,
            weights: Weights::Stack(&down),
            groups,
        };
        let values = second.scaled(down.columns, None, steps)?;
        return steps.convert(values, y);
    }
    absent("scale", &args.scale, " unless x is i8")?;
    absent("offset", &args.offset, " unless x is i8")?;

    if y.is_empty() || up.groups() == 0 {
        return Ok(());
    }
    let gated = args.function.is_gated();
    let tile = |hardware: &Hardware| {
        let up = UpWeights::single(up.shape(x.dtype(), hardware.isa)?, gated);
        FfnTiling::new(&x, up, down.shape(x.dtype(), hardware.isa)?, hardware)
    };
    steps.kernel([y], tile, |tiling, [y], context, workspace| {
        let isa = context.token().isa();
        let end_of = groups.map(|groups| move |expert| groups.rows(expert).end);
        let network = Network {
            x: *x.view(),
            up: (
                UpWeights::single(up.open(x.dtype(), isa)?, gated),
                up.bias.as_ref().map(|bias| *bias.view()),
            ),
            down: (down.open(x.dtype(), isa)?, down.bias.as_ref().map(|bias| *bias.view())),
            activation: args.function.activation(),
            clamp: Clamp::NONE,
            gate_last: true,
            end_of: end_of.as_ref().map(|end_of| end_of as _),
        };
        network.run(y, tiling, context, workspace)
    })
}

/// The hidden rows as `i8`.
fn requantise<'a>(
    args: &Ffn<'a>,
    first: Product<'a, '_>,
    [up, down]: [Layer; 2],
    steps: &mut Steps<'a>,
) -> Result<Operand<'a>> {
    let scale = with_an_axis(present("scale", args.scale, "for x of i8")?)?;
    let offset = args.offset.map(with_an_axis).transpose()?;
    let (experts, inner) = (up.groups(), down.inner);
    let per_expert = |tensor: &Operand| matches!(*tensor.shape(), [len] if len == 1 || len == experts);
    let per_column = scale.shape() == &[experts, inner][usize::from(first.groups.is_none())..];
    ensure!(
        per_column || per_expert(&scale),
        Shape,
        "scale",
        format!("one for all, for each expert, or for each of its {inner} columns"),
        scale
    );
    if let Some(offset) = offset {
        ensure!(per_expert(&offset), Shape, "offset", "one for all, or for each expert", offset);
    }

    let (values, codes) =
        (first.scaled(up.columns, None, steps)?, steps.scratch(I8, &[args.x.rows(), inner])?);
    first.for_rows("activate and quantise", [values, codes], steps, |_, _, expert, [values, codes]| {
        let gates = values.slice(values.len() - inner..values.len());
        gates.activate(args.function.activation());
        let ups = if args.function.is_gated() { values.numbers() } else { Numbers::all(1.0) };
        let own = |tensor: &Operand| tensor.float(expert % tensor.len());
        let (scale, offset) = (
            if per_column { scale.row(expert) } else { Numbers::all(own(&scale)) },
            offset.as_ref().map_or(0.0, own),
        );
        codes.compute([gates.numbers(), ups, scale], |[gate, up, scale]| gate * up * scale + offset);
    })?;
    Ok(codes)
}
