use opwright_core::reference::Array;
use opwright_core::{Accepts, DType, Draw, Layout, Output, Result, Tensor, operator};
use opwright_gemm::WeightShape;

use super::pack::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// Recovers the weight that `pack` was given, exactly.
    pub fn unpack -> Unpack, UNPACK;
    formula: "unpack(pack(weight)) = weight",
    required {
        /// What `pack` returned.
        packed: tensor(Accepts::dtypes(&[DType::U8]).any_strides()),
    }
    optional {}
    outputs {
        /// `[N, K]` or `[E, N, K]`, in the dtype that was packed.
        weight: Output::new("", ""),
    }
    infer: infer,
    tiling: tiling::unpack,
    cpu: kernel::cpu::unpack,
    reference: kernel::reference::unpack,
    samples: samples,
}

fn infer(Unpack { packed }: &Unpack<Layout>) -> Result<[Layout; 1]> {
    Ok([WeightShape::new("packed", packed)?.plain()?])
}

fn samples(draw: &mut Draw) -> Vec<Unpack<Tensor>> {
    let case = |shape| {
        let packed = kernel::reference::packed_bytes(&Array::new(&draw.floats(shape).view()));
        Unpack::new(draw.tensor(DType::U8, &packed.shape, |_, i| packed.data[i]))
    };
    SAMPLE_SHAPES.map(case).into()
}
