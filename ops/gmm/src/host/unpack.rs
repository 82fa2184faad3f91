use opwright_core::reference::Array;
use opwright_core::{Accepts, DType, Draw, Layout, Output, Result, Tensor, operator};
use opwright_gemm::WeightShape;

use crate::{Pack, kernel, tiling};

operator! {
    /// Recovers the weight that `pack` was given: exactly, or as its quantised values.
    pub fn unpack -> Unpack, UNPACK;
    formula: "unpack(pack(weight)) = weight",
    required {
        /// What `pack` returned.
        packed: tensor(Accepts::dtypes(&[DType::U8]).any_strides()),
    }
    optional {}
    outputs {
        /// `[N, K]` or `[E, N, K]`, in the dtype that was packed, or in f32 if it was quantised.
        weight: Output::new("", ""),
    }
    infer: infer,
    tiling: tiling::unpack,
    cpu: kernel::cpu::unpack,
    cuda: tiling::cuda::unpack => kernel::cuda::unpack,
    reference: kernel::packed_reference::unpack,
    samples: samples,
}

fn infer(Unpack { packed }: &Unpack<Layout>) -> Result<[Layout; 1]> {
    Ok([WeightShape::new("packed", packed)?.plain()?])
}

fn samples(draw: &mut Draw) -> Vec<Unpack<Tensor>> {
    let case = |call: Pack<Tensor>| {
        let arrays = call.with_tensors(|tensor| Array::new(&tensor.view()));
        let (shape, bytes) = kernel::packed_reference::packed(&arrays.with_tensors(|array| array));
        Unpack::new(Tensor::from_slice(&bytes, &shape).expect("the shape is that of the bytes"))
    };
    super::pack::version_1_samples(draw).into_iter().map(case).collect()
}
