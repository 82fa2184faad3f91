//! Operators whose output elements each depend on one element of every input.

use opwright_core::{Hardware, Layout, MAX_RANK, Phase, Result, Split, Tiling, Work};

use super::ACTIVATION_FLOPS;
use crate::{Activate, Add, Cast, Gate, Multiply};

/// Tasks start at multiples of this many elements, so that they share no cache line.
pub(crate) const CHUNK: usize = 64;

pub(crate) struct ElementwiseTiling {
    name: &'static str,
    /// The output's shape, with its last axes merged into the longest row that all the tensors allow.
    pub(crate) merged: Layout,
    /// Over chunks of the flattened output, so that one long row is shared too.
    pub(crate) split: Split,
    pub(crate) streams: bool,
}

pub(crate) fn add(args: &Add<Layout>, out: &[Layout], hardware: &Hardware) -> Result<ElementwiseTiling> {
    tile("add", [args.x, args.y], out[0], 0.0, hardware)
}

pub(crate) fn multiply(
    args: &Multiply<Layout>,
    out: &[Layout],
    hardware: &Hardware,
) -> Result<ElementwiseTiling> {
    tile("multiply", [args.x, args.y], out[0], 0.0, hardware)
}

pub(crate) fn cast(args: &Cast<Layout>, out: &[Layout], hardware: &Hardware) -> Result<ElementwiseTiling> {
    tile("convert", [args.x], out[0], 0.0, hardware)
}

pub(crate) fn activate(
    args: &Activate<Layout>,
    out: &[Layout],
    hardware: &Hardware,
) -> Result<ElementwiseTiling> {
    tile("activate", [args.x], out[0], ACTIVATION_FLOPS, hardware)
}

pub(crate) fn gate(args: &Gate<Layout>, out: &[Layout], hardware: &Hardware) -> Result<ElementwiseTiling> {
    tile("gate", [args.gate, args.up], out[0], ACTIVATION_FLOPS, hardware)
}

/// `flops` is for each element.
fn tile<const N: usize>(
    name: &'static str,
    inputs: [Layout; N],
    out: Layout,
    flops: f64,
    hardware: &Hardware,
) -> Result<ElementwiseTiling> {
    let bytes = out.dtype().size() + N * inputs[0].dtype().size();
    let work = Work { bytes: out.len() as f64 * bytes as f64, flops: out.len() as f64 * flops };
    Ok(ElementwiseTiling {
        name,
        merged: merge(inputs, out)?,
        split: Split::even(out.len().div_ceil(CHUNK), work, hardware),
        streams: hardware.streams(work),
    })
}

/// See [`ElementwiseTiling::merged`].
pub(super) fn merge<const N: usize>(mut inputs: [Layout; N], out: Layout) -> Result<Layout> {
    for input in &mut inputs {
        *input = input.broadcast_to(out.shape())?;
    }
    let merge_from = |axis: usize| {
        let mut shape = [0; MAX_RANK];
        shape[..axis].copy_from_slice(&out.shape()[..axis]);
        shape[axis] = out.shape()[axis..].iter().product();
        // A row must be dense, or one repeated element.
        let fits = |tensor: &Layout| {
            tensor.reshape(&shape[..=axis]).is_ok_and(|rows| matches!(rows.strides()[axis], 0 | 1))
        };
        inputs.iter().chain([&out]).all(fits).then(|| Layout::new(out.dtype(), &shape[..=axis]))
    };
    (0..out.rank()).find_map(merge_from).unwrap_or(Ok(out))
}

impl Tiling for ElementwiseTiling {
    fn phases(&self) -> Vec<Phase> {
        let kernel = if self.streams { "streaming" } else { "cached" };
        vec![Phase::new(self.name, kernel, self.split).block("row", self.merged.width())]
    }
}
