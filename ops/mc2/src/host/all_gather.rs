use opwright_core::{DType, Draw, Layout, Output, Result, Tensor, operator};

use super::{ANY, SAMPLE_SHAPES, alone, axis_of, with_extent, world_size};
use crate::{kernel, tiling};

operator! {
    /// Joins all ranks' tensors in rank order, and gives every rank the whole.
    pub fn all_gather -> AllGather, ALL_GATHER;
    formula: "out = concat([x[r] for r in ranks], axis)",
    required {
        /// Of the same shape and dtype on every rank.
        x: tensor(ANY),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// The axis along which they are joined. A negative one counts from the last.
        axis: value(i64) = 0,
    }
    outputs {
        /// Like x, but W times as long on that axis.
        out: Output::new("x", ""),
    }
    infer: infer,
    tiling: tiling::collectives::all_gather,
    cpu: kernel::cpu::copies::all_gather,
    reference: kernel::reference::plain_all_gather,
    samples: samples,
}

fn infer(AllGather { x, group, axis }: &AllGather<Layout>) -> Result<[Layout; 1]> {
    let axis = axis_of(x, *axis)?;
    Ok([with_extent(x, axis, x.shape()[axis].saturating_mul(world_size(group)?))?])
}

fn samples(draw: &mut Draw) -> Vec<AllGather<Tensor>> {
    let group = alone();
    let mut cases = vec![AllGather::new(draw.integers(DType::I64, &[3, 5], -9..9), group.clone())];
    for (shape, axis) in SAMPLE_SHAPES.into_iter().zip([0, -1, 0, 1, -1]) {
        cases.push(AllGather::new(draw.floats(shape), group.clone()).axis(axis));
    }
    cases
}
