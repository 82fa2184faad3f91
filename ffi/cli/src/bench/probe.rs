//! Checks the outputs of the very call that is timed.
//!
//! The `f64` reference would take minutes on a whole workload. So a large call is cut down to a few
//! rows, with the experts or the heads that those need, and only they are compared.

use anyhow::{Result, bail, ensure};
use opwright::cuda::Stream;
use opwright::{Context, DType, Definition, Tensor, Value, View};
use serde::Serialize;

use super::cost::{Cost, Named};

/// How much of a result was compared with the reference.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Coverage {
    All,
    Rows,
    /// None of it: the call is large and cannot be cut, so the operator's own samples stood in.
    Samples,
}

/// The operators whose output rows depend on the same rows of these parameters, and on no other row.
const BY_ROW: [(&str, &[&str]); 14] = [
    ("add", &["x", "y"]),
    ("rms_norm", &["x"]),
    ("add_rms_norm", &["x", "residual"]),
    ("linear", &["x"]),
    ("grouped_linear", &["x"]),
    ("ffn", &["x"]),
    ("gated_ffn", &["x"]),
    ("route", &["logits"]),
    ("unpermute", &["slots", "weights"]),
    ("fused_moe", &["x", "ids", "weights"]),
    ("rope", &["x", "cos", "sin"]),
    ("matmul_all_reduce", &["x"]),
    ("all_gather_matmul", &["x"]),
    ("matmul_reduce_scatter", &["x"]),
];

/// `args` has plain weights.
pub fn check(
    args: &Named<View>,
    outputs: &[Tensor],
    cost: Cost,
    context: &Context,
    gpu: Option<&Stream>,
) -> Result<Coverage> {
    let definition = args.0;
    let mut probe = Probe {
        definition,
        args: args.1.iter().map(|value| value.map(|view| Part::Whole(*view))).collect(),
        outputs: outputs.iter().map(|output| Part::Whole(output.view())).collect(),
    };
    let tensors = || args.1.iter().flat_map(Value::tensors);
    let came_packed = tensors().any(|tensor| tensor.dtype() == DType::U8 && definition.name != "add");
    // The reference visits every row, even an empty one.
    let visits = |shape: &[usize]| shape.iter().map(|&extent| extent.max(1) as f64).product::<f64>();
    let shapes = tensors().map(|tensor| tensor.shape()).chain(outputs.iter().map(|output| output.shape()));
    let elements: f64 = shapes.map(visits).sum();
    let is_vast_and_empty = |tensor: &View| tensor.is_empty() && visits(tensor.shape()) > 1e6;
    let coverage = match () {
        _ if came_packed || outputs.is_empty() || tensors().any(is_vast_and_empty) => Coverage::Samples,
        _ if cost.flops + 100.0 * elements < 1e8 => Coverage::All,
        _ if probe.cut(args)? => Coverage::Rows,
        _ => Coverage::Samples,
    };
    match coverage {
        Coverage::Samples => match gpu {
            Some(gpu) => _ = opwright::check::samples_on_gpu(gpu, definition, 1)?,
            None => _ = opwright::check::samples(definition, &[context.token()], context.executor(), 1)?,
        },
        _ => probe.compare()?,
    }
    Ok(coverage)
}

enum Part<'a> {
    Whole(View<'a>),
    Cut(Tensor),
}

impl Part<'_> {
    fn view(&self) -> View<'_> {
        match self {
            Self::Whole(view) => *view,
            Self::Cut(tensor) => tensor.view(),
        }
    }

    /// Keeps these positions of one axis.
    fn keep(&mut self, axis: usize, positions: &[usize]) -> Result<()> {
        let mut shape = self.view().shape().to_vec();
        shape[axis] = positions.len();
        let mut kept = Tensor::zeros(self.view().dtype(), &shape)?;
        for (to, &from) in positions.iter().enumerate() {
            kept.view_mut().slice(axis, to..to + 1)?.copy_from(self.view().slice(axis, from..from + 1)?)?;
        }
        *self = Self::Cut(kept);
        Ok(())
    }
}

struct Probe<'a> {
    definition: &'static Definition,
    args: Vec<Value<Part<'a>>>,
    outputs: Vec<Part<'a>>,
}

/// The last position, which is in a partial tile if any is, and one from the inside.
fn spread(extent: usize) -> Vec<usize> {
    let mut positions = vec![extent * 3 / 7, extent - 1];
    positions.dedup();
    positions
}

impl<'a> Probe<'a> {
    /// Makes the call smaller, if it knows how.
    fn cut(&mut self, args: &Named<View>) -> Result<bool> {
        let out = *self.outputs[0].view().layout();
        if out.is_empty() || out.rank() < 2 {
            return Ok(false);
        }
        if self.definition.name == "attention" {
            return self.cut_attention(args);
        }
        let Some((_, by_row)) = BY_ROW.iter().find(|(name, _)| *name == self.definition.name) else {
            return Ok(false);
        };
        for axis in 0..out.rank() - 1 {
            let rows = spread(out.shape()[axis]);
            self.keep(by_row, out.rank() - axis, &rows)?;
            self.outputs.iter_mut().try_for_each(|output| output.keep(axis, &rows))?;
        }

        // Each row, or each slot, gets a copy of its expert, and the others go.
        let part = |name| Named(self.definition, &self.args).tensor(name).map(|part| part.view().to_f64());
        let (ids, ends) = (part("ids"), part("ends"));
        if let Some(ids) = ids {
            let experts: Vec<_> = ids.iter().map(|&id| id.max(0.0) as usize).collect();
            self.keep(&["gate_up", "up", "down"], 3, &experts)?;
            let shape =
                Named(self.definition, &self.args).tensor("ids").map(|ids| ids.view().shape().to_vec());
            let renumbered = |slot: usize| if ids[slot] < 0.0 { -1.0 } else { slot as f64 };
            self.set(
                "ids",
                Value::Tensor(Part::Cut(Tensor::from_fn(
                    DType::I32,
                    &shape.unwrap_or_default(),
                    renumbered,
                )?)),
            );
        } else if let Some(ends) = ends {
            let group = |row: usize| ends.iter().position(|&end| (row as f64) < end);
            let groups: Vec<_> = spread(out.shape()[0]).into_iter().filter_map(group).collect();
            self.keep(&["weight"], 3, &groups)?;
            self.keep(&["bias"], 2, &groups)?;
            let ends = Tensor::from_fn(DType::I32, &[groups.len()], |group| group as f64 + 1.0)?;
            self.set("ends", Value::Tensor(Part::Cut(ends)));
        }
        Ok(true)
    }

    /// Keeps the last sequence, two heads of its last group, and a few queries from the inside.
    fn cut_attention(&mut self, args: &Named<View>) -> Result<bool> {
        let shape = |name| args.tensor(name).map(|tensor| tensor.shape());
        let (Some(&[batch, heads, queries, _]), Some(&[_, groups, keys, _])) = (shape("q"), shape("k"))
        else {
            return Ok(false);
        };
        let own_heads: Vec<_> =
            spread(heads / groups).iter().map(|head| heads - heads / groups + head).collect();
        let first = queries * 5 / 7;
        let own_queries: Vec<_> = (first..queries.min(first + 3)).collect();
        for (axis, positions) in [&[batch - 1], &own_heads[..], &own_queries].into_iter().enumerate() {
            self.keep(&["q", "mask"], 4 - axis, positions)?;
            self.outputs.iter_mut().try_for_each(|output| output.keep(axis, positions))?;
        }
        self.keep(&["sinks"], 1, &own_heads)?;
        self.keep(&["k", "v"], 4, &[batch - 1])?;
        self.keep(&["k", "v"], 3, &[groups - 1])?;
        if args.flag("causal") {
            let offset = args.int("causal_offset").unwrap_or(keys as i64 - queries as i64);
            self.set("causal_offset", Value::Int(offset.saturating_add(first as i64)));
        }
        Ok(true)
    }

    /// Keeps `positions` along the axis that is `from_end` from the end, in the named tensors that
    /// have it. An axis of one may be broadcast, and stays.
    fn keep(&mut self, names: &[&str], from_end: usize, positions: &[usize]) -> Result<()> {
        for (param, value) in self.definition.params.iter().zip(&mut self.args) {
            if let Value::Tensor(part) = value
                && names.contains(&param.name)
                && let Some(axis) = part.view().rank().checked_sub(from_end)
                && (part.view().shape()[axis] > 1
                    || ["gate_up", "down", "weight", "bias"].contains(&param.name))
            {
                part.keep(axis, positions)?;
            }
        }
        Ok(())
    }

    fn set(&mut self, name: &str, value: Value<Part<'a>>) {
        if let Some(index) = self.definition.params.iter().position(|param| param.name == name) {
            self.args[index] = value;
        }
    }

    fn compare(&self) -> Result<()> {
        let args: Vec<_> = self.args.iter().map(|value| value.map(Part::view)).collect();
        let outputs = self.definition.outputs_for(&args).zip(&self.outputs);
        for ((output, got), expected) in outputs.zip(self.definition.reference(&args)?) {
            let (dtype, got) = (got.view().dtype(), got.view().to_f64());
            ensure!(got.len() == expected.len(), "{} and its reference differ in size", output.name);
            if let Some((got, expected)) =
                got.iter().zip(expected).find(|(got, expected)| !expected.admits(**got, dtype))
            {
                let (value, tolerance) = (expected.value, expected.tolerance(dtype));
                bail!(
                    "wrong result: {} has {got} where the reference has {value} within {tolerance:.3e}",
                    output.name
                );
            }
        }
        Ok(())
    }
}
