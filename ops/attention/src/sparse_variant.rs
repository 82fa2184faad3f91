//! Block-sparse attention that keeps the statistics of its softmax apart, for the crate `cann`.

use opwright_core::{Arena, Context, Hardware, Layout, Result, View, ViewMut};

use crate::tiling::block_sparse::BlockSparseTiling;
use crate::{BlockSparseAttention, kernel, tiling};

/// The arguments of `block_sparse_attention`. Rows must be dense, and the last sequence must end where `q` does.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "they are the operator's")]
pub struct BlockSparseCall<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub q_ends: T,
    pub kv_ends: T,
    pub blocks: T,
    pub block_size: usize,
    pub scale: f64,
}

impl<T: Copy> BlockSparseCall<T> {
    fn lower<U: opwright_core::Operand>(&self, convert: impl Fn(T) -> U) -> BlockSparseAttention<U> {
        let [q, k, v, q_ends, kv_ends, blocks] =
            [self.q, self.k, self.v, self.q_ends, self.kv_ends, self.blocks].map(convert);
        BlockSparseAttention::new(q, k, v, q_ends, kv_ends, blocks, self.block_size).scale(self.scale)
    }

    /// Checks the call and tiles it.
    pub fn tile(&self, layout: impl Fn(T) -> Layout, hardware: &Hardware) -> Result<BlockSparseTiling> {
        let args = self.lower(layout);
        crate::host::block_sparse::infer(&args)?;
        tiling::block_sparse::forward(&args, &[], hardware)
    }

    /// Writes the result, and in `[T, heads, 2]` of `f32` each query's greatest score and the sum of its weights
    /// relative to that.
    pub fn attend<'a>(
        &self,
        view: impl Fn(T) -> View<'a>,
        outputs: &mut [ViewMut; 2],
        tiling: &BlockSparseTiling,
        context: &Context,
        workspace: Arena,
    ) -> Result<()> {
        kernel::cpu::block_sparse::forward(&self.lower(view), outputs, tiling, context, workspace)
    }
}
