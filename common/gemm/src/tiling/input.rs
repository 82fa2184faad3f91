//! How the rows that a weight multiplies reach the kernels.

use opwright_core::{DType, Hardware, Layout, Phase, Region, Result, Split, Work, WorkspaceLayout};

use crate::format::LINE;
use crate::shape::WeightShape;

/// Bytes that follow the codes of a quantised row: its scale, and the sum of its codes.
pub(crate) const ROW_SCALE_BYTES: usize = 8;

/// Rows in the workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) layout: Layout,
    pub(crate) region: Region<u8>,
    /// K, rounded up to a whole step.
    pub(crate) padded: usize,
    /// Over the rows, for the pass that writes them.
    pub(crate) split: Split,
}

impl Rows {
    fn new(
        rows: usize,
        weight: &WeightShape,
        dtype: DType,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let padded = weight.input_width();
        let scale = if dtype.is_float() { 0 } else { ROW_SCALE_BYTES / dtype.size() };
        // An odd number of lines, so that the rows of a tile fall in different cache sets.
        let per_line = LINE / dtype.size();
        let stride = (padded.saturating_add(scale).div_ceil(per_line) | 1).saturating_mul(per_line);
        let layout = Layout::new(dtype, &[rows, stride]).map_err(|error| error.of_argument("workspace"))?;
        let split = Split::even(rows, Work::bytes(layout.len().saturating_mul(6)), hardware);
        Ok(Self { layout, region: workspace.reserve(&[layout.bytes()]), padded, split })
    }
}

/// Rows that an operator makes itself, such as one product's output for the next.
#[derive(Clone, Debug)]
pub struct InputBuffer {
    /// In the form that kernels read.
    pub(crate) rows: Rows,
    /// Where they are written first, if they are then quantised.
    pub(crate) floats: Option<Rows>,
}

impl InputBuffer {
    /// Reserves `rows` rows to be multiplied by `weight`.
    pub fn new(
        rows: usize,
        weight: &WeightShape,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let mut reserve = |dtype| Rows::new(rows, weight, dtype, hardware, workspace);
        Ok(Self {
            rows: reserve(weight.input_dtype(hardware.isa))?,
            floats: weight.quantises_input().then(|| reserve(DType::F32)).transpose()?,
        })
    }

    /// Describes the quantisation, if there is one.
    pub fn phase(&self) -> Option<Phase> {
        self.floats.map(|_| Phase::new("quantise the rows", "rows", self.rows.split))
    }
}

/// The caller's rows: where they lie if possible, else converted into the workspace.
#[derive(Clone, Debug)]
pub struct InputTiling {
    pub(crate) converted: Option<Rows>,
}

impl InputTiling {
    /// Decides for an `x` that is to be multiplied by `weight`.
    pub fn new(
        x: &Layout,
        weight: &WeightShape,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        Self::for_blocks(x, x.rows(), weight, hardware, workspace)
    }

    /// As [`InputTiling::new`], where at most `rows` of `x` are prepared at a time.
    pub fn for_blocks(
        x: &Layout,
        rows: usize,
        weight: &WeightShape,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let dtype = weight.input_dtype(hardware.isa);
        let readable = weight.reads(x.dtype(), hardware.isa)
            && dtype.is_float()
            && x.width() == weight.input_width()
            && x.reshape(&[x.rows(), x.width()]).is_ok();
        let converted = (!readable).then(|| Rows::new(rows, weight, dtype, hardware, workspace));
        Ok(Self { converted: converted.transpose()? })
    }

    /// Whether it keeps a copy of every row in the workspace.
    pub fn converts(&self) -> bool {
        self.converted.is_some()
    }

    /// Describes the conversion, if there is one.
    pub fn phase(&self) -> Option<Phase> {
        self.converted.map(|rows| Phase::new("convert the input", "rows", rows.split))
    }
}
