//! The outputs of inference, from what the kernels write.

use opwright_core::DType::{Bf16, F32, I8};
use opwright_core::{Result, ensure, expect};

use super::Inference;
use crate::host::attention::{Axes, extents};
use crate::host::{absent, like, present, typed};
use crate::lowering::{Numbers, Operand, Steps};

/// `softmaxLse` as `[B, N, Sq, 1]`, if it is wanted, for the queries `q`.
pub(super) fn wanted_lse<'a>(args: &Inference<'a>, q: &Operand) -> Result<Option<Operand<'a>>> {
    if !args.returns_lse {
        return Ok(None);
    }
    let lse = present("lse", args.lse, "with softmaxLseFlag")?;
    expect::dtype("lse", &lse, F32)?;
    let [batch, heads, room, _] = extents(q);
    let axes = Axes(if args.axes().is_packed() { "TND" } else { "BNSD" });
    axes.shaped("lse", lse, &lse, [batch, heads, room, 1]).map(Some)
}

pub(super) fn write_lse(statistics: Operand, lse: Operand, steps: &mut Steps) -> Result<()> {
    steps.rows("take the logarithms", [lse], &|row, [to]| {
        let [greatest, total] = [0, 1].map(|column| statistics.row(row).get(column));
        let saw_nothing = greatest == f32::NEG_INFINITY && total == 0.0;
        to.set(0, if saw_nothing { f32::INFINITY } else { greatest + total.ln() });
    })
}

/// The scale and the offset of an output of `i8`: `[1, 1]` or `[N, Dv]`.
pub(super) struct Quantiser<'a> {
    scale: Operand<'a>,
    offset: Option<Operand<'a>>,
}

impl<'a> Quantiser<'a> {
    /// `None` if `out`, which is `[B, N, Sq, Dv]`, is floating.
    pub(super) fn new(args: &Inference<'a>, out: &Operand, steps: &mut Steps<'a>) -> Result<Option<Self>> {
        if out.dtype() != I8 {
            absent("out_scale", &args.out_scale, " unless the output is i8")?;
            absent("out_offset", &args.out_offset, " unless the output is i8")?;
            return Ok(None);
        }
        let [_, heads, _, size] = extents(out);
        let scale = present("out_scale", args.out_scale, "for an output of i8")?;
        typed(
            "out_scale",
            &scale,
            if args.q.dtype() == Bf16 { &[F32, Bf16] } else { &[F32] },
            scale.shape(),
        )?;
        let features = heads * size;
        ensure!(
            [1, features].contains(&scale.len()),
            Shape,
            "out_scale",
            format!("1 or {features} numbers"),
            scale
        );
        args.out_offset.iter().try_for_each(|offset| like("out_offset", offset, &scale))?;
        let shape = if scale.len() == 1 { [1, 1] } else { [heads, size] };
        let scale = steps.reshaped(scale, &shape)?;
        let offset = args.out_offset.map(|offset| steps.reshaped(offset, &shape)).transpose()?;
        Ok(Some(Self { scale, offset }))
    }

    /// Writes the codes of `result` for each entry and position that `is_query`, and zeros for the others.
    pub(super) fn write(
        &self,
        result: Operand,
        out: Operand,
        is_query: &(dyn Fn(usize, usize) -> bool + Sync),
        steps: &mut Steps,
    ) -> Result<()> {
        let [_, heads, len, _] = extents(&out);
        steps.rows("quantise the result", [out], &|row, [to]| {
            if !is_query(row / len / heads, row % len) {
                return to.clear();
            }
            let of_head = |tensor: &Operand<'a>| {
                if tensor.len() == 1 { Numbers::all(tensor.float(0)) } else { tensor.row(row / len % heads) }
            };
            let offset = self.offset.as_ref().map_or(Numbers::all(0.0), of_head);
            to.compute([result.row(row), of_head(&self.scale), offset], |[x, scale, offset]| {
                x * scale + offset
            });
        })
    }
}
