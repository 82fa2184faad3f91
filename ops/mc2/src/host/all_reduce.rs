use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, operator};

use super::{SAMPLE_SHAPES, alone};
use crate::{kernel, tiling};

operator! {
    /// Gives every rank the sum of all ranks' tensors.
    ///
    /// The sum is kept in f32, in rank order, and is rounded once. So every rank gets the same bits.
    pub fn all_reduce -> AllReduce, ALL_REDUCE;
    formula: "out = sum(x[r] for r in ranks)",
    required {
        /// Of the same shape and dtype on every rank.
        x: tensor(FLOAT),
        /// The ranks.
        group: handle("Group"),
    }
    optional {}
    outputs {
        /// The sum.
        out: Output::new("x", "x.shape").may_replace(&["x"]),
    }
    infer: infer,
    tiling: tiling::collectives::all_reduce,
    cpu: kernel::cpu::sums::all_reduce,
    reference: kernel::reference::plain_all_reduce,
    samples: samples,
}

fn infer(args: &AllReduce<Layout>) -> Result<[Layout; 1]> {
    Ok([args.x.dense()])
}

fn samples(draw: &mut Draw) -> Vec<AllReduce<Tensor>> {
    let group = alone();
    let shapes = SAMPLE_SHAPES.into_iter().chain([&[][..]]);
    shapes.map(|shape| AllReduce::new(draw.floats(shape), group.clone())).collect()
}
