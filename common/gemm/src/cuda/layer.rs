//! One product with a weight that is plain or quantised.

use std::ops::Range;

use opwright_core::gpu::{Gpu, Launcher};
use opwright_core::{DType, Layout, Phase, Result, ViewMut, WorkspaceLayout, ensure};

use super::quantised::QuantisedProduct;
use super::{Grouping, NamedWeight, Operands, Problem, Product, Routing};
use crate::format::PANEL;
use crate::shape::{Form, WeightShape};

/// One layer to plan.
#[derive(Clone, Debug)]
pub struct LayerProblem {
    /// The bound on the rows that are multiplied.
    pub rows: usize,
    /// Its shape has the rows' dtype.
    pub weight: NamedWeight,
    /// The output channels that are used. They start at a panel.
    pub channels: Range<usize>,
    /// Whose weight each row takes.
    pub grouping: Grouping,
    /// The type of the bias, if there is one.
    pub bias: Option<DType>,
    /// Whether there is an activation.
    pub activates: bool,
    /// The type of the output.
    pub out: DType,
    /// As in [`Problem`]. Only if [`NamedWeight::can_gate`].
    pub(super) gated: bool,
    /// The up projection of a gate, if that is a weight of its own.
    pub(super) up: Option<NamedWeight>,
}

/// The plan of one layer.
pub struct Layer {
    problem: LayerProblem,
    route: Route,
}

enum Route {
    Plain(Product),
    Quantised(Box<QuantisedProduct>),
}

impl NamedWeight {
    /// A weight that multiplies rows of `dtype`. Packed floats are refused, as they gain nothing on a GPU.
    pub fn for_rows(argument: &'static str, layout: &Layout, dtype: DType) -> Result<Self> {
        let shape = Self::new(argument, layout)?.shape.times(dtype);
        let expected = "a plain weight or a quantised one, as the GPU has no product with packed floats";
        ensure!(shape.form != Form::Packed || shape.coding.is_some(), Unsupported, argument, expected, shape);
        let expected = "f32, like x, as the GPU has no kernel for a 16-bit weight with f32 rows";
        ensure!(!shape.widened, Unsupported, argument, expected, shape);
        Ok(Self { argument, shape })
    }

    /// Whether one product can compute this gate and its up projection, which is `up` or else its second half.
    pub(super) fn can_gate(&self, up: Option<&Self>) -> bool {
        let is_quantised = self.shape.coding.is_some();
        match up {
            Some(up) => is_quantised && up.shape == self.shape && !self.is_permuted(),
            None => !is_quantised || self.shape.columns.is_multiple_of(2 * PANEL),
        }
    }
}

impl LayerProblem {
    /// A dense product with all of the weight and no epilogue.
    pub fn new(rows: usize, weight: NamedWeight) -> Self {
        Self {
            rows,
            weight,
            channels: 0..weight.shape.columns,
            grouping: Grouping::One,
            bias: None,
            activates: false,
            out: weight.shape.dtype,
            gated: false,
            up: None,
        }
    }
}

impl Layer {
    /// Chooses the kernels, and reserves what they need.
    pub fn new(layer: LayerProblem, gpu: &Gpu, workspace: &mut WorkspaceLayout) -> Self {
        let LayerProblem { rows, weight: NamedWeight { shape, .. }, grouping, gated, .. } = layer;
        assert!(layer.channels.start.is_multiple_of(PANEL) && layer.channels.end <= shape.columns);
        assert!(!gated || layer.channels.len() == shape.columns && layer.weight.can_gate(layer.up.as_ref()));
        let weight = WeightShape { columns: layer.channels.len() << u8::from(layer.up.is_some()), ..shape };
        let finishes =
            layer.activates || layer.bias.is_some_and(|bias| [bias, layer.out] != [shape.dtype; 2]);
        let problem = Problem { rows, weight, grouping, gated, finishes };
        let route = match shape.coding {
            None => Route::Plain(Product::new(problem, gpu, workspace)),
            Some(_) => Route::Quantised(QuantisedProduct::new(problem, gpu, workspace).into()),
        };
        Self { problem: layer, route }
    }

    /// Its launches.
    pub fn phases(&self, name: &'static str) -> Vec<Phase> {
        match &self.route {
            Route::Plain(product) => product.phases(name),
            Route::Quantised(product) => product.phases(name),
        }
    }

    /// Queues the layer. Panics unless the tensors are as planned.
    pub fn run(&self, launcher: &Launcher, operands: &Operands, out: &ViewMut) -> Result<()> {
        assert!(operands.x.rows() == self.problem.rows);
        // SAFETY: each row is its own.
        unsafe { self.run_routed(launcher, operands, Routing::default(), out) }
    }

    /// As [`Layer::run`], with rows that are gathered or scattered.
    ///
    /// # Safety
    /// As for [`Product::run_routed`].
    pub(super) unsafe fn run_routed(
        &self,
        launcher: &Launcher,
        operands: &Operands,
        routing: Routing,
        out: &ViewMut,
    ) -> Result<()> {
        match &self.route {
            Route::Plain(product) => {
                let weight =
                    operands.weight.slice(operands.weight.rank() - 2, self.problem.channels.clone())?;
                // SAFETY: the caller's promise.
                unsafe { product.run_routed(launcher, &Operands { weight, ..*operands }, routing, out) }
            }
            // SAFETY: likewise.
            Route::Quantised(product) => unsafe {
                product.run(launcher, &self.problem, operands, routing, out)
            },
        }
    }
}
