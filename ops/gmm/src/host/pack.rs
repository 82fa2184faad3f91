use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, operator};
use opwright_gemm::{WeightShape, format};

use crate::{kernel, tiling};

operator! {
    /// Rearranges a weight into the order in which the matrix kernels read it.
    ///
    /// Every matrix operator takes the result in place of the weight. It is an ordinary byte tensor
    /// with a versioned header, the same on every processor, so it can be saved and loaded
    /// elsewhere. Keep its shape: it starts with the weight's E and N, and the rest encodes K and
    /// the dtype.
    pub fn pack -> Pack, PACK;
    formula: "unpack(pack(weight)) = weight",
    required {
        /// `[N, K]`, or `[E, N, K]` for groups or experts.
        weight: tensor(FLOAT.any_strides()),
    }
    optional {}
    outputs {
        /// The packed weight, which must be dense.
        packed: Output::new("", "").dense(),
    }
    infer: infer,
    tiling: tiling::pack,
    cpu: kernel::cpu::pack,
    reference: kernel::reference::pack,
    samples: samples,
}

/// Around a panel's 16 columns, a step's 2 values of k, and a transposed square's 16 or 32.
pub(super) const SAMPLE_SHAPES: [&[usize]; 10] = [
    &[0, 4],
    &[3, 0],
    &[0, 2, 2],
    &[1, 1],
    &[15, 31],
    &[16, 32],
    &[17, 33],
    &[48, 70],
    &[1, 16, 16],
    &[3, 35, 67],
];

fn infer(Pack { weight }: &Pack<Layout>) -> Result<[Layout; 1]> {
    Ok([format::encode(&WeightShape::new("weight", weight)?)?])
}

fn samples(draw: &mut Draw) -> Vec<Pack<Tensor>> {
    SAMPLE_SHAPES.map(|shape| Pack::new(draw.floats(shape))).into()
}
