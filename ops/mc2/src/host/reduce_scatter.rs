use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, operator};

use super::{SAMPLE_SHAPES, alone, axis_of, equal_share, with_extent, world_size};
use crate::{kernel, tiling};

operator! {
    /// Sums all ranks' tensors, and gives each rank an equal block of the sum.
    ///
    /// The blocks have the bits that `all_reduce` gives.
    pub fn reduce_scatter -> ReduceScatter, REDUCE_SCATTER;
    formula: "out = split(sum(x[r] for r in ranks), W, axis)[rank]",
    required {
        /// Of the same shape and dtype on every rank.
        x: tensor(FLOAT),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// The axis that is cut, whose length is a multiple of W. A negative one counts from the last.
        axis: value(i64) = 0,
    }
    outputs {
        /// Like x, but with that axis divided by W.
        out: Output::new("x", ""),
    }
    infer: infer,
    tiling: tiling::collectives::reduce_scatter,
    cpu: kernel::cpu::sums::reduce_scatter,
    reference: kernel::reference::plain_reduce_scatter,
    samples: samples,
}

fn infer(ReduceScatter { x, group, axis }: &ReduceScatter<Layout>) -> Result<[Layout; 1]> {
    let axis = axis_of(x, *axis)?;
    Ok([with_extent(x, axis, equal_share(x, axis, world_size(group)?)?)?])
}

fn samples(draw: &mut Draw) -> Vec<ReduceScatter<Tensor>> {
    let group = alone();
    let cases = SAMPLE_SHAPES.into_iter().zip([0, -1, 0, 1, -1]);
    cases.map(|(shape, axis)| ReduceScatter::new(draw.floats(shape), group.clone()).axis(axis)).collect()
}
