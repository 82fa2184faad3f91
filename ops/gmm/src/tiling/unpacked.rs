//! The operators that multiply by a weight's own values.

use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};
use opwright_gemm::{Precision, UnpackedProduct, WeightShape};

use crate::{LinearCrossEntropy, UnpackedLinear};

/// The logits that exist at once, which take 8 MiB. The words are whole runs of `int16`.
const TOKENS_AT_ONCE: usize = 1024;
pub(crate) const WORDS_AT_ONCE: usize = 2048;

pub(crate) struct UnpackedTiling {
    pub(crate) product: UnpackedProduct,
    workspace: WorkspaceLayout,
}

pub(crate) fn unpacked_linear(
    args: &UnpackedLinear<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<UnpackedTiling> {
    let weight = WeightShape::new("weight", &args.weight)?.channels(args.start, args.stop)?;
    let rows = (args.x.rows(), args.x.dtype());
    let mut workspace = WorkspaceLayout::default();
    let precision = Precision::allowing(args.int16, args.winograd);
    let product = UnpackedProduct::new(rows, weight, args.transposed, precision, hardware, &mut workspace);
    Ok(UnpackedTiling { product, workspace })
}

impl Tiling for UnpackedTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.product.phases("multiply").to_vec()
    }
}

/// One token's softmax so far. See the kernel for its fields.
pub(crate) const STATE_WORDS: usize = 4;

pub(crate) struct CrossEntropyTiling {
    /// Over the tokens of a block.
    pub(crate) split: Split,
    pub(crate) states: Region<f32>,
    /// A block of logits, which become probabilities. At the end it holds the targets' rows of the weight.
    pub(crate) logits: Region<f32>,
    /// They take turns with the rest of the workspace.
    pub(crate) of_logits: UnpackedProduct,
    pub(crate) of_gradient: Option<UnpackedProduct>,
    workspace: WorkspaceLayout,
}

pub(crate) fn linear_cross_entropy(
    args: &LinearCrossEntropy<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<CrossEntropyTiling> {
    let whole = WeightShape::new("weight", &args.weight)?;
    let weight = whole.channels(0, Some(whole.columns.min(WORDS_AT_ONCE)))?;
    let tokens = args.x.rows().div_ceil(args.x.rows().div_ceil(TOKENS_AT_ONCE).max(1));

    let mut common = WorkspaceLayout::default();
    let states = common.reserve(&[tokens, STATE_WORDS]);
    let logits = common.reserve(&[tokens, weight.columns.max(weight.inner)]);
    let mut workspace = common;
    let mut tile = |transposed| {
        let mut own = common;
        let product = UnpackedProduct::new(
            (tokens, args.x.dtype()),
            weight,
            transposed,
            Precision::allowing(args.int16, false),
            hardware,
            &mut own,
        );
        workspace = workspace.max(own);
        product
    };
    Ok(CrossEntropyTiling {
        split: Split::even(tokens, Work::bytes(16 * tokens * weight.columns), hardware),
        states,
        logits,
        of_logits: tile(false),
        of_gradient: args.return_grad_x.then(|| tile(true)),
        workspace,
    })
}

impl Tiling for CrossEntropyTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let softmax = Phase::new("softmax", "online", self.split).block("words", WORDS_AT_ONCE);
        let of_gradient = self.of_gradient.iter().flat_map(|product| product.phases("sum the gradient"));
        self.of_logits.phases("multiply").into_iter().chain([softmax]).chain(of_gradient).collect()
    }
}
