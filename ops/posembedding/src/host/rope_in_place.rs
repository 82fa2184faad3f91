use opwright_core::{Draw, FLOAT, INDEX, Layout, Result, Tensor, expect, operator};

use super::angles::{self, Angles, TABLE, has_angles};
use crate::{kernel, tiling};

operator! {
    /// Rotates queries and keys where they lie, to the same bits as `rope`.
    ///
    /// They may be slices of one projection, and have different numbers of heads.
    pub fn rope_in_place -> RopeInPlace, ROPE_IN_PLACE;
    formula: "q = rope(q, cos, sin)\nk = rope(k, cos, sin)",
    required {
        /// `[..., D]`, such as `[T, heads, D]`.
        q: updated(FLOAT),
        /// Such as `[T, kv_heads, D]`, of q's dtype.
        k: updated(FLOAT),
        /// As for `rope`. It must suit both.
        cos: tensor(TABLE),
        /// Of the shape and dtype of `cos`.
        sin: tensor(TABLE),
    }
    optional {
        /// As for `rope`.
        interleaved: value(bool) = false,
        /// As for `rope`, such as `[T]` with tables `[positions, R]`.
        positions: tensor(INDEX.any_strides()),
    }
    outputs {}
    infer: infer,
    tiling: tiling::rope_in_place,
    cpu: kernel::cpu::rope_in_place,
    cuda: tiling::cuda::rope_in_place => kernel::cuda::rope_in_place,
    ascend: tiling::ascend::rope_in_place => kernel::ascend::rope_in_place,
    reference: kernel::reference::rope_in_place,
    samples: samples,
}

has_angles!(RopeInPlace);

fn infer(args: &RopeInPlace<Layout>) -> Result<[Layout; 0]> {
    expect::dtype("k", &args.k, args.q.dtype())?;
    args.angles().check("q", &args.q)?;
    args.angles().check("k", &args.k)?;
    Ok([])
}

fn samples(draw: &mut Draw) -> Vec<RopeInPlace<Tensor>> {
    let mut cases = Vec::new();
    for (q, Angles { cos, sin, positions, interleaved }) in angles::samples(draw) {
        let mut shape = q.shape().to_vec();
        if let [_, kv_heads, _] = &mut shape[..] {
            *kv_heads = kv_heads.div_ceil(2);
        }
        cases.push(RopeInPlace { q, k: draw.floats(&shape), cos, sin, interleaved, positions });
    }
    cases
}
