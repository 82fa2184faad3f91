//! The products of a projection up, and the rows that they read and write.

use opwright_core::{DType, Hardware, Isa, Layout, Phase, Region, Result, WorkspaceLayout};

use super::UpWeights;
use crate::format::PANEL;
use crate::shape::WeightShape;
use crate::tiling::input::{InputBuffer, InputTiling};
use crate::tiling::{Problem, Product};

/// The tiling of a projection up, gated or not.
#[derive(Clone, Debug)]
pub struct UpProjection {
    /// For the first weight.
    pub(super) input: InputTiling,
    pub(super) hidden: InputBuffer,
    /// The product that finishes the hidden rows.
    pub(super) product: Product,
    pub(super) separate: Option<Box<SeparateGate>>,
}

/// What a gate with a weight of its own adds.
#[derive(Clone, Debug)]
pub(super) struct SeparateGate {
    /// The input once more, if the up weight reads it in another form than the gate's does.
    pub(super) up_input: Option<InputTiling>,
    /// Room for the activated gate, unless the hidden rows are written as `f32` and so can hold it.
    pub(super) gates: Option<(Region<u8>, Layout)>,
    pub(super) product: Product,
}

impl UpProjection {
    /// Tiles for blocks of at most `input_rows` of `x`. Those make at most `hidden_rows`, which are more if they
    /// are gathered for several experts, and which `down` will multiply.
    pub fn new(
        x: &Layout,
        [input_rows, hidden_rows]: [usize; 2],
        weights: UpWeights<WeightShape>,
        down: &WeightShape,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let input = InputTiling::for_blocks(x, input_rows, &weights.first(), hardware, workspace)?;
        let UpWeights::Separate { gate, up } = weights else {
            let hidden = InputBuffer::new(hidden_rows, down, hardware, workspace)?;
            let problem = Problem {
                gated: matches!(weights, UpWeights::Stacked(_)),
                interleaved: matches!(weights, UpWeights::Interleaved(_)),
                ..Problem::new(hidden_rows, weights.first())
            };
            let product = Product::new(problem, hardware, workspace);
            return Ok(Self { input, hidden, product, separate: None });
        };

        let up_input = (!read_the_same_rows(&gate, &up, hardware.isa))
            .then(|| InputTiling::for_blocks(x, input_rows, &up, hardware, workspace))
            .transpose()?;
        let hidden = InputBuffer::new(hidden_rows, down, hardware, workspace)?;
        let written = hidden.floats.unwrap_or(hidden.rows).layout.dtype();
        let gates = (written != DType::F32)
            .then(|| reserve_gates(hidden_rows, gate.columns, workspace))
            .transpose()?;
        // The two products take turns with the rest of the workspace.
        let mut for_gate = *workspace;
        let gate = Product::new(Problem::new(hidden_rows, gate), hardware, &mut for_gate);
        let product = Product::new(Problem::new(hidden_rows, up), hardware, workspace);
        *workspace = workspace.max(for_gate);
        let separate = Some(Box::new(SeparateGate { up_input, gates, product: gate }));
        Ok(Self { input, hidden, product, separate })
    }

    /// Describes it, with `name` for the product that finishes the hidden rows.
    pub fn phases(&self, name: &'static str) -> impl Iterator<Item = Phase> {
        let gate = self.separate.iter().flat_map(|gate| {
            let up_input = gate.up_input.as_ref().and_then(InputTiling::phase);
            up_input.into_iter().chain(gate.product.phases("project the gate"))
        });
        self.input.phase().into_iter().chain(gate).chain(self.product.phases(name)).chain(self.hidden.phase())
    }
}

/// Whether rows that were prepared for one of these weights serve the other too.
fn read_the_same_rows(first: &WeightShape, second: &WeightShape, isa: Isa) -> bool {
    let form =
        |weight: &WeightShape| (weight.input_dtype(isa), weight.input_width(), weight.blocks().is_some());
    form(first) == form(second)
}

fn reserve_gates(
    rows: usize,
    columns: usize,
    workspace: &mut WorkspaceLayout,
) -> Result<(Region<u8>, Layout)> {
    // An odd number of lines, so that the rows of a tile fall in different cache sets.
    let stride = (columns.div_ceil(PANEL) | 1).saturating_mul(PANEL);
    let padded = Layout::new(DType::F32, &[rows, stride]).map_err(|error| error.of_argument("workspace"))?;
    Ok((workspace.reserve(&[padded.bytes()]), padded.slice(1, 0..columns)?.0))
}
