//! The first half of a feed-forward network: a projection up, an activation and perhaps a gate. It leaves the
//! hidden rows in the form that the projection down reads.

mod run;
mod tiling;

use opwright_core::{Error, ErrorKind, Layout, Result, ensure};

pub use self::run::UpOperands;
pub use self::tiling::UpProjection;
use crate::shape::WeightShape;

/// The weights of an [`UpProjection`], or their shapes.
#[derive(Clone, Copy, Debug)]
pub enum UpWeights<W> {
    /// No gate: `activation(x * weight^T)`.
    Ungated(W),
    /// The gate's rows, and then as many up rows. One product computes both.
    Stacked(W),
    /// A gate's row and its up row, by turns. One product computes both.
    Interleaved(W),
    /// Two weights of one shape, each in its own format. The activated gate waits as `f32` for the second product.
    #[allow(missing_docs, reason = "named by their roles")]
    Separate { gate: W, up: W },
}

impl<W: Copy> UpWeights<W> {
    /// One weight, which is stacked if it is `gated`.
    pub fn single(weight: W, gated: bool) -> Self {
        if gated { Self::Stacked(weight) } else { Self::Ungated(weight) }
    }

    /// From the arguments `gate_up` and `up` of a gated operator. `open` is given each one's name.
    pub fn gated<T>(gate_up: T, up: Option<T>, open: impl Fn(&'static str, T) -> Result<W>) -> Result<Self> {
        let first = open("gate_up", gate_up)?;
        Ok(match up {
            None => Self::Stacked(first),
            Some(up) => Self::Separate { gate: first, up: open("up", up)? },
        })
    }

    /// Heeds an operator's options `gated` and `interleaved`, which say what a single weight holds.
    pub fn arranged(self, gated: bool, interleaved: bool) -> Result<Self> {
        let is_single = matches!(self, Self::Stacked(_));
        ensure!(gated || is_single, Value, "gated", "true where gate and up are apart", gated);
        let expected = "false unless one weight holds both gate and up";
        ensure!(!interleaved || (gated && is_single), Value, "interleaved", expected, interleaved);
        Ok(match self {
            Self::Stacked(weight) if interleaved => Self::Interleaved(weight),
            Self::Stacked(weight) => Self::single(weight, gated),
            other => other,
        })
    }

    /// The weight whose sums are activated.
    pub fn first(&self) -> W {
        let (Self::Ungated(first)
        | Self::Stacked(first)
        | Self::Interleaved(first)
        | Self::Separate { gate: first, .. }) = *self;
        first
    }
}

impl UpWeights<WeightShape> {
    /// Refuses the argument `up` of a gated operator, for a `device` whose kernels take stacked weights only.
    pub fn expect_stacked(up: Option<Layout>, device: &str) -> Result<()> {
        let expected = || format!("none, as the {device} takes gate and up only stacked in gate_up");
        up.map_or(Ok(()), |up| Err(Error::new(ErrorKind::Unsupported, "up", expected(), up)))
    }

    /// The columns of all the weights, and so of their bias.
    pub fn columns(&self) -> usize {
        self.first().columns.saturating_mul(1 + usize::from(matches!(self, Self::Separate { .. })))
    }

    /// I, the width of a hidden row. Fails unless gate and up have equal shapes.
    pub fn hidden_columns(&self) -> Result<usize> {
        match self {
            Self::Ungated(weight) => Ok(weight.columns),
            Self::Stacked(gate_up) | Self::Interleaved(gate_up) => gate_up.gated_columns("gate_up"),
            Self::Separate { gate, up } => {
                let extents = |weight: &WeightShape| [weight.groups, weight.columns, weight.inner];
                let expected = || {
                    let shape = &extents(gate)[usize::from(!gate.grouped)..];
                    format!("the shape {shape:?} of gate_up, which holds the gate alone if up is given")
                };
                ensure!(extents(up) == extents(gate), Shape, "up", expected(), up);
                Ok(gate.columns)
            }
        }
    }
}
