//! Latent attention: a product for each head, the forward pass on one KV head, and another product for each head.
//!
//! The rows between them lie head by head, which makes each head a group of the matrix engine.

use opwright_core::{DType, Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputBuffer, Problem, Product, WeightShape};

use super::forward::{self, ForwardTiling};
use crate::LatentAttention;
use crate::host::spec::{Batch, Spec};

/// A block has about this many rows of `q`: 9 MiB of DeepSeek's, once they are projected to f32.
const BLOCK_ROWS: usize = 4096;
/// It has at least this many tokens, so that the products are not bound by reading their weights.
const FEWEST_TOKENS: usize = 64;

pub(crate) struct LatentTiling {
    /// Tokens in a block.
    pub(crate) block: usize,
    /// Where each head's rows end.
    pub(crate) ends: Region<usize>,
    /// The projected queries, each followed by its rotary features.
    pub(crate) queries: Region<u8>,
    /// Their type.
    pub(crate) dtype: DType,
    /// Over the rows of a block, for copying the two parts of each.
    pub(crate) copy: Split,
    pub(crate) into_latents: Projection,
    pub(crate) attention: ForwardTiling,
    pub(crate) attention_workspace: Region<u8>,
    pub(crate) out_of_latents: Projection,
    workspace: WorkspaceLayout,
}

pub(crate) struct Projection {
    pub(crate) input: InputBuffer,
    pub(crate) product: Product,
}

impl Projection {
    /// Also returns the workspace up to the end of its input, after which others may take turns with its product.
    fn new(
        rows: usize,
        weight: WeightShape,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<(Self, WorkspaceLayout)> {
        let input = InputBuffer::new(rows, &weight, hardware, workspace)?;
        let after_input = *workspace;
        Ok((
            Self { input, product: Product::new(Problem::new(rows, weight), hardware, workspace) },
            after_input,
        ))
    }

    fn phases(&self, name: &'static str) -> impl Iterator<Item = Phase> {
        self.input.phase().into_iter().chain(self.product.phases(name))
    }
}

pub(crate) fn latent_attention(
    args: &LatentAttention<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<LatentTiling> {
    let [key, value] = args.weights()?;
    let heads = key.groups;
    let block = (BLOCK_ROWS / heads).max(FEWEST_TOKENS).min(args.q.shape()[0]);
    let rows = block * heads;

    let &[pages, page_size, width] = args.cache.shape() else { unreachable!("it has been checked") };
    let k = args.cache.reshape(&[pages, page_size, 1, width])?;
    // Queries of bf16 let a cache of codes be multiplied in that type.
    let dtype = if args.q.dtype() == DType::Bf16 { DType::Bf16 } else { DType::F32 };
    let spec = Spec {
        q: Layout::new(dtype, &[block, heads, width]).map_err(|error| error.of_argument("workspace"))?,
        k,
        v: k.slice(3, 0..key.columns)?.0,
        batch: Batch::Paged(args.batch(args.scales)),
        options: args.options(args.q.width()),
        gate: None,
    };
    let attention = forward::tile(&spec, hardware);

    let mut shared = WorkspaceLayout::default();
    let ends = shared.reserve(&[heads]);
    let queries = shared.reserve(&[spec.q.bytes()]);
    let [mut first, mut last] = [shared; 2];
    let (into_latents, _) = Projection::new(rows, key, hardware, &mut first)?;
    let (out_of_latents, mut middle) = Projection::new(rows, value, hardware, &mut last)?;
    let attention_workspace = middle.reserve(&[attention.workspace()]);
    Ok(LatentTiling {
        block,
        ends,
        queries,
        dtype,
        copy: Split::even(rows, Work::bytes((rows * args.q.width()).saturating_mul(8)), hardware),
        into_latents,
        attention,
        attention_workspace,
        out_of_latents,
        workspace: first.max(middle).max(last),
    })
}

impl Tiling for LatentTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    /// Those of one block.
    fn phases(&self) -> Vec<Phase> {
        let mut phases = vec![Phase::new("sort the queries", "rows", self.copy).block("tokens", self.block)];
        phases.extend(self.into_latents.phases("project the queries"));
        phases.extend(self.attention.phases());
        phases.extend(self.out_of_latents.phases("project the values"));
        phases
    }
}
