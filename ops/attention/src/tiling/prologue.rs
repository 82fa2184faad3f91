//! The prologue of latent attention: up to four products, and a pass over the rows of each of the first three.

use opwright_core::{DType, Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{InputBuffer, InputTiling, Problem, Product, WeightShape};

use super::WriteCacheTiling;
use crate::MlaPrologue;

/// A block's projected queries take about this much: 341 of DeepSeek's tokens.
const BLOCK_BYTES: usize = 32 << 20;
/// Fewer tokens would leave the products bound by reading their weights, and more would gain nothing.
const FEWEST_TOKENS: usize = 128;
const MOST_TOKENS: usize = 2048;

/// What the tiling depends on.
#[allow(missing_docs, reason = "as in `mla_prologue`")]
#[derive(Clone, Copy)]
pub struct PrologueShape {
    /// `[T, H]`, of floats or of codes.
    pub x: Layout,
    /// The dtype of the compressed queries.
    pub compressed: DType,
    pub heads: usize,
    pub rotary: usize,
    pub q_down: Option<WeightShape>,
    pub q_up: WeightShape,
    pub kv_down: WeightShape,
    pub key: Option<WeightShape>,
}

/// The tiling of a [`Prologue`](crate::variants::prologue::Prologue).
pub struct PrologueTiling {
    /// Tokens in a block.
    pub(crate) block: usize,
    pub(crate) heads: usize,
    /// Where each head's rows end.
    pub(crate) ends: Region<usize>,
    /// A block's cosines and sines.
    pub(crate) angles: Region<f32>,
    /// The sums of the latest product.
    pub(crate) sums: Region<u8>,
    /// What goes into the cache.
    pub(crate) latents: Region<f32>,
    /// The compressed queries, and the scales that they have as codes, unless the caller wants them.
    pub(crate) compressed: Region<u8>,
    pub(crate) compressed_scales: Region<f32>,
    pub(crate) compressed_dtype: DType,
    /// These take turns with the rest of the workspace.
    pub(crate) kv_down: Stage<InputTiling>,
    pub(crate) q_down: Option<Stage<InputTiling>>,
    pub(crate) q_up: Stage<InputTiling>,
    pub(crate) key: Option<Stage<InputBuffer>>,
    pub(crate) store: WriteCacheTiling,
    /// How many threads pass over the latents, the compressed queries and the heads.
    pub(crate) passes: Passes,
    workspace: WorkspaceLayout,
}

pub(crate) struct Stage<Input> {
    pub(crate) input: Input,
    pub(crate) product: Product,
}

pub(crate) struct Passes {
    pub(crate) latents: Split,
    pub(crate) compressed: Split,
    pub(crate) heads: Split,
}

pub(crate) fn mla_prologue(
    args: &MlaPrologue<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<PrologueTiling> {
    PrologueTiling::new(&args.shape()?, hardware)
}

impl PrologueTiling {
    /// For weights that fit x and each other.
    pub fn new(shape: &PrologueShape, hardware: &Hardware) -> Result<Self> {
        let &PrologueShape { x, heads, rotary, q_down, q_up, kv_down, key, .. } = shape;
        let by_size = BLOCK_BYTES / size_of::<f32>() / q_up.columns.max(1);
        let block = by_size.clamp(FEWEST_TOKENS, MOST_TOKENS).min(x.rows());
        let width = q_down.map_or(0, |weight| weight.columns);
        let compressed =
            Layout::new(shape.compressed, &[block, width]).map_err(|error| error.of_argument("workspace"))?;
        let head_rows = block.saturating_mul(heads);

        let mut shared = WorkspaceLayout::default();
        let ends = shared.reserve(&[key.map_or(0, |_| heads)]);
        let angles = shared.reserve(&[block, 2, rotary]);
        let sums = shared.reserve(&[block, width.max(q_up.columns).max(kv_down.columns), size_of::<f32>()]);
        let latents = shared.reserve(&[block, kv_down.columns]);
        let compressed_bytes = shared.reserve(&[compressed.bytes()]);
        let compressed_scales = shared.reserve(&[block]);

        let mut workspace = shared;
        let mut stage = |rows: &Layout, weight: WeightShape| -> Result<_> {
            let mut own = shared;
            let input = InputTiling::for_blocks(rows, block, &weight, hardware, &mut own)?;
            let product = Product::new(Problem::new(block, weight), hardware, &mut own);
            workspace = workspace.max(own);
            Ok(Stage { input, product })
        };
        let kv_stage = stage(&x, kv_down)?;
        let down_stage = q_down.map(|weight| stage(&x, weight)).transpose()?;
        let up_stage = stage(if q_down.is_some() { &compressed } else { &x }, q_up)?;
        let key_stage = key.map(|weight| -> Result<_> {
            let mut own = shared;
            let input = InputBuffer::new(head_rows, &weight, hardware, &mut own)?;
            let product = Product::new(Problem::new(head_rows, weight), hardware, &mut own);
            workspace = workspace.max(own);
            Ok(Stage { input, product })
        });

        let pass = |rows: usize, columns: usize| {
            Split::even(rows, Work::bytes(block.saturating_mul(columns).saturating_mul(8)), hardware)
        };
        Ok(Self {
            block,
            heads,
            ends,
            angles,
            sums,
            latents,
            compressed: compressed_bytes,
            compressed_scales,
            compressed_dtype: shape.compressed,
            kv_down: kv_stage,
            q_down: down_stage,
            q_up: up_stage,
            key: key_stage.transpose()?,
            store: WriteCacheTiling::new(block.saturating_mul(kv_down.columns).saturating_mul(4), hardware),
            passes: Passes {
                latents: pass(block, kv_down.columns),
                compressed: pass(block, width),
                heads: pass(head_rows, q_up.columns),
            },
            workspace,
        })
    }
}

impl Stage<InputTiling> {
    fn phases(&self, name: &'static str) -> impl Iterator<Item = Phase> {
        self.input.phase().into_iter().chain(self.product.phases(name))
    }
}

impl Tiling for PrologueTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    /// Those of one block.
    fn phases(&self) -> Vec<Phase> {
        let mut phases = Vec::from_iter(self.kv_down.phases("project the latents"));
        phases.push(
            Phase::new("normalise and rotate", "rows", self.passes.latents).block("tokens", self.block),
        );
        phases.extend(self.store.phases());
        if let Some(stage) = &self.q_down {
            phases.extend(stage.phases("compress the queries"));
            phases.push(Phase::new("normalise", "rows", self.passes.compressed));
        }
        phases.extend(self.q_up.phases("project the queries"));
        phases.push(Phase::new("rotate the heads", "rows", self.passes.heads));
        if let Some(Stage { input, product }) = &self.key {
            phases.extend(input.phase().into_iter().chain(product.phases("absorb the keys' weight")));
        }
        phases
    }
}
