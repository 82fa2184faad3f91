//! What `host` and `tiling` know about a weight.

use std::fmt;

use opwright_core::{DType, Error, ErrorKind, Isa, Layout, Result, ensure, expect};

use crate::blocks::Blocks;
use crate::blocks::formats::BlockFormat;
use crate::format::{self, LINE, PANEL};
use crate::micro::Microkernel;
use crate::quant::{Affine, Coding, Quant};

/// How a weight's elements lie, which decides the kernels that can read it in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the panels of [`mod@format`].
    Packed,
    /// Consecutive along K, as PyTorch stores a linear layer.
    InnerDense,
    /// Consecutive along N: a transposed view of a `[K, N]` matrix.
    ColumnsDense,
    /// As that, but [`PANEL`] columns at a time: `[N / PANEL, K, PANEL]`, which is CANN's `FRACTAL_NZ`.
    Tiled,
    /// Any other strides.
    Scattered,
}

/// A weight `[N, K]`, or one for each group, `[E, N, K]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightShape {
    /// The type of its elements. If it is quantised, that of the rows which it multiplies, or `f32`.
    pub dtype: DType,
    /// How it is quantised, if it is.
    pub coding: Option<Coding>,
    /// Whether it has the axis E.
    pub grouped: bool,
    /// E, or 1.
    pub groups: usize,
    /// N, the output channels.
    pub columns: usize,
    /// K, which is summed over.
    pub inner: usize,
    /// How its elements lie.
    pub form: Form,
    /// Whether it has 16-bit elements and multiplies rows of `f32`, for which kernels widen them.
    pub widened: bool,
}

impl WeightShape {
    /// Reads the layout of a plain or packed weight.
    pub fn new(argument: &str, layout: &Layout) -> Result<Self> {
        if !layout.dtype().is_float() {
            let expected = "a floating tensor, or bytes with the shape and strides that pack gave them";
            let refuse = || Error::new(ErrorKind::Type, argument, expected, format!("{layout:?}"));
            return format::decode(layout).ok_or_else(refuse);
        }
        Self::plain_layout(argument, layout)
    }

    /// Reads the layout of a weight that is not packed: floats, or the codes of a quantised one.
    pub fn plain_layout(argument: &str, layout: &Layout) -> Result<Self> {
        let (grouped, [groups, columns, inner]) = match *layout.shape() {
            [columns, inner] => (false, [1, columns, inner]),
            [groups, columns, inner] => (true, [groups, columns, inner]),
            _ => return Err(Error::new(ErrorKind::Shape, argument, "the shape [N, K] or [E, N, K]", layout)),
        };
        let form = match layout.strides() {
            [.., 1] => Form::InnerDense,
            [.., 1, _] => Form::ColumnsDense,
            _ => Form::Scattered,
        };
        Ok(Self {
            dtype: layout.dtype(),
            coding: None,
            grouped,
            groups,
            columns,
            inner,
            form,
            widened: false,
        })
    }

    /// Reads the layout `[E, N / PANEL, K, PANEL]` of floats with dense rows, and panics on any other.
    pub fn tiled(layout: &Layout) -> Self {
        let &[groups, panels, inner, PANEL] = layout.shape() else { panic!("{layout} has no panels") };
        assert!(layout.dtype().is_float() && layout.has_dense_rows());
        Self {
            dtype: layout.dtype(),
            coding: None,
            grouped: true,
            groups,
            columns: panels * PANEL,
            inner,
            form: Form::Tiled,
            widened: false,
        }
    }

    /// What rows of GGUF's blocks are once they have been packed.
    pub fn of_blocks(argument: &str, layout: &Layout, format: BlockFormat) -> Result<Self> {
        let expected = "the shape [N, bytes] or [E, N, bytes]";
        ensure!(matches!(layout.rank(), 2 | 3), Shape, argument, expected, layout);
        let (values, bytes) = (format.block_values(), format.block_bytes());
        let expected =
            || format!("rows of whole {} blocks, of {bytes} bytes for {values} values", format.name());
        let got = || format!("rows of {} bytes", layout.width());
        ensure!(layout.width().is_multiple_of(bytes), Shape, argument, expected(), got());
        let shape = Self::plain_layout(argument, layout)?.packed(Some(Coding::Blocks(format.blocks())));
        let inner =
            (layout.width() / bytes).checked_mul(values).filter(|&inner| isize::try_from(inner).is_ok());
        let too_long = || Error::new(ErrorKind::Shape, argument, "rows whose values can be counted", got());
        Ok(Self { inner: inner.ok_or_else(too_long)?, ..shape })
    }

    /// The shape of `[groups, columns, inner]` codes from a [`Source`](crate::Source), which multiply rows of
    /// `dtype`. Rows of `i8` are multiplied by the codes themselves, into exact `i32` sums.
    pub fn sourced([groups, columns, inner]: [usize; 3], dtype: DType, isa: Isa) -> Self {
        let coding = (dtype == DType::I8).then_some(Coding::Affine(Affine::per_channel(Quant::W8a8)));
        Self {
            dtype: Microkernel::best(isa, dtype).left,
            coding,
            grouped: true,
            groups,
            columns,
            inner,
            form: Form::Scattered,
            widened: false,
        }
    }

    /// What this plain weight is once it has been packed.
    #[must_use]
    pub fn packed(self, coding: Option<Coding>) -> Self {
        let dtype = if coding.is_some() { DType::F32 } else { self.dtype };
        Self { dtype, coding, form: Form::Packed, ..self }
    }

    /// The same weight, to multiply rows of `dtype`. A quantised one takes any, and another its own or `f32`.
    #[must_use]
    pub fn times(self, dtype: DType) -> Self {
        match self.coding {
            Some(_) => Self { dtype, ..self },
            None => Self { widened: dtype == DType::F32 && self.dtype != dtype, ..self },
        }
    }

    /// The type of the rows that it multiplies.
    pub(crate) fn row_dtype(&self) -> DType {
        if self.widened { DType::F32 } else { self.dtype }
    }

    /// Refuses a [`widened`](#structfield.widened) weight, for an operator that takes none.
    pub fn expect_same_dtype(self, argument: &str) -> Result<Self> {
        ensure!(!self.widened, Type, argument, "f32, like x", self);
        Ok(self)
    }

    /// Refuses weights that would be widened for `x`, as the kernels of `device` multiply one type only.
    pub fn expect_unmixed(x: &Layout, weights: &[(&str, &Layout)], device: &str) -> Result<()> {
        weights.iter().try_for_each(|&(argument, layout)| {
            let weight = Self::new(argument, layout)?.times(x.dtype());
            let expected =
                || format!("f32, like x, as the {device} has no kernel for a 16-bit weight with f32 rows");
            ensure!(!weight.widened, Unsupported, argument, expected(), weight);
            Ok(())
        })
    }

    /// A weight `[N, K]` that can multiply the rows of `x`.
    pub fn matrix(argument: &str, layout: &Layout, x: &Layout) -> Result<Self> {
        Self::new(argument, layout)?.for_input(argument, false, x)
    }

    /// A weight `[E, N, K]` that can multiply the rows of `x`.
    pub fn stack(argument: &str, layout: &Layout, x: &Layout) -> Result<Self> {
        Self::new(argument, layout)?.for_input(argument, true, x)
    }

    /// That of the output channels from `start` to `stop`, or to the last.
    pub fn channels(self, start: usize, stop: Option<usize>) -> Result<Self> {
        let stop = stop.unwrap_or(self.columns);
        ensure!(stop <= self.columns, Value, "stop", format!("at most N = {}", self.columns), stop);
        let expected = || format!("a multiple of {PANEL}, up to {stop}");
        ensure!(start.is_multiple_of(PANEL) && start <= stop, Value, "start", expected(), start);
        Ok(Self { columns: stop - start, ..self })
    }

    /// [`WeightShape::times`], if it can multiply such rows.
    pub fn for_dtype(self, argument: &str, dtype: DType) -> Result<Self> {
        let weight = self.times(dtype);
        ensure!(weight.row_dtype() == dtype, Type, argument, format!("{dtype}, like x"), weight);
        Ok(weight)
    }

    fn for_input(self, argument: &str, grouped: bool, x: &Layout) -> Result<Self> {
        let inner = expect::width("x", x)?;
        let weight = self.for_dtype(argument, x.dtype())?;
        let expected =
            || format!("the shape [{}N, {inner}], to multiply {x}", if grouped { "E, " } else { "" });
        ensure!(weight.grouped == grouped && weight.inner == inner, Shape, argument, expected(), weight);
        Ok(weight)
    }

    /// Half of N, for a weight that holds a gate and then an up projection.
    pub fn gated_columns(&self, argument: &str) -> Result<usize> {
        ensure!(
            self.columns.is_multiple_of(2),
            Shape,
            argument,
            "an even N: gate rows, then as many up rows",
            self
        );
        Ok(self.columns / 2)
    }

    /// The dense layout of the plain weight.
    pub fn plain(&self) -> Result<Layout> {
        Layout::new(self.dtype, &[self.groups, self.columns, self.inner][usize::from(!self.grouped)..])
    }

    /// Steps of a microkernel over all of K. Each takes a line of a panel, or a superblock of a block format.
    pub fn steps(&self) -> usize {
        self.inner.div_ceil(self.depth())
    }

    /// Values of k in a step.
    pub(crate) fn depth(&self) -> usize {
        self.coding.map_or(format::depth(self.dtype), Coding::depth)
    }

    pub(crate) fn affine(&self) -> Option<Affine> {
        if let Some(Coding::Affine(coding)) = self.coding { Some(coding) } else { None }
    }

    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        if let Some(Coding::Blocks(coding)) = &self.coding { Some(coding) } else { None }
    }

    /// Bytes in a panel, with those of its scales.
    pub(crate) fn panel_bytes(&self) -> usize {
        self.coding.map_or(self.steps() * LINE, |coding| coding.panel_bytes(self.inner))
    }

    /// Whether its [`Input`](crate::Input) is bytes with a scale for each row. A block format's product takes floats,
    /// and quantises them itself.
    pub(crate) fn quantises_input(&self) -> bool {
        self.affine().is_some_and(|coding| coding.quant == Quant::W8a8)
    }

    /// The elements that are read from each row of its input.
    pub(crate) fn input_width(&self) -> usize {
        if self.blocks().is_some() { self.inner } else { self.steps().saturating_mul(self.depth()) }
    }

    /// The type of the panels that a [`Microkernel`] is given. Codes that multiply floats are expanded to it.
    pub(crate) fn panel_dtype(&self) -> DType {
        if self.quantises_input() { DType::U8 } else { self.dtype }
    }

    /// The type in which kernels read the rows that it multiplies.
    pub(crate) fn input_dtype(&self, isa: Isa) -> DType {
        if self.blocks().is_some() || self.widened {
            return DType::F32;
        }
        Microkernel::best(isa, self.panel_dtype()).left
    }

    /// Whether it can also read rows of `dtype` as they are.
    pub(crate) fn reads(&self, dtype: DType, isa: Isa) -> bool {
        dtype == self.input_dtype(isa) || self.blocks().is_some() && dtype.is_float()
    }

    /// Panels in one group.
    pub fn panels(&self) -> usize {
        self.columns.div_ceil(PANEL)
    }

    /// Where a panel starts in the packed bytes, counting panels through all groups.
    pub(crate) fn panel_offset(&self, panel: usize) -> usize {
        format::HEADER + panel * self.panel_bytes()
    }

    /// Where the permutation of K starts, if there is one.
    pub(crate) fn permutation_offset(&self) -> usize {
        self.panel_offset(self.groups * self.panels())
    }
}

impl fmt::Display for WeightShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let packed = if self.form == Form::Packed { "packed " } else { "" };
        let extents = &[self.groups, self.columns, self.inner][usize::from(!self.grouped)..];
        match self.coding {
            Some(coding) => write!(f, "{packed}{coding}{extents:?}"),
            None => write!(f, "{packed}{}{extents:?}", self.dtype),
        }
    }
}
