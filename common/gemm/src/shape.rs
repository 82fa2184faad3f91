//! What `host` and `tiling` know about a weight.

use std::fmt;

use opwright_core::{DType, Error, ErrorKind, Isa, Layout, Result, ensure, expect};

use crate::format::{self, LINE, PANEL};
use crate::micro::Microkernel;
use crate::quant::{Coding, Quant};

/// How a weight's elements lie, which decides the kernels that can read it in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In the panels of [`mod@format`].
    Packed,
    /// Consecutive along K, as PyTorch stores a linear layer.
    InnerDense,
    /// Consecutive along N: a transposed view of a `[K, N]` matrix.
    ColumnsDense,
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
        Ok(Self { dtype: layout.dtype(), coding: None, grouped, groups, columns, inner, form })
    }

    /// The shape of `[groups, columns, inner]` codes from a [`Source`](crate::Source), which multiply rows of
    /// `dtype`. Rows of `i8` are multiplied by the codes themselves, into exact `i32` sums.
    pub fn sourced([groups, columns, inner]: [usize; 3], dtype: DType, isa: Isa) -> Self {
        let coding = Coding::new(Quant::W8a8, None, false).filter(|_| dtype == DType::I8);
        Self {
            dtype: Microkernel::best(isa, dtype).left,
            coding,
            grouped: true,
            groups,
            columns,
            inner,
            form: Form::Scattered,
        }
    }

    /// What this plain weight is once it has been packed.
    #[must_use]
    pub fn packed(self, coding: Option<Coding>) -> Self {
        Self { coding, form: Form::Packed, ..self }.times(DType::F32)
    }

    /// The same weight, to multiply rows of `dtype`. Only a quantised one has the choice.
    #[must_use]
    pub fn times(self, dtype: DType) -> Self {
        if self.coding.is_some() { Self { dtype, ..self } } else { self }
    }

    /// A weight `[N, K]` that can multiply the rows of `x`.
    pub fn matrix(argument: &str, layout: &Layout, x: &Layout) -> Result<Self> {
        Self::new(argument, layout)?.times(x.dtype()).for_input(argument, false, x)
    }

    /// A weight `[E, N, K]` that can multiply the rows of `x`.
    pub fn stack(argument: &str, layout: &Layout, x: &Layout) -> Result<Self> {
        Self::new(argument, layout)?.times(x.dtype()).for_input(argument, true, x)
    }

    fn for_input(self, argument: &str, grouped: bool, x: &Layout) -> Result<Self> {
        let inner = expect::width("x", x)?;
        ensure!(self.dtype == x.dtype(), Type, argument, format!("{}, like x", x.dtype()), self);
        let expected =
            || format!("the shape [{}N, {inner}], to multiply {x}", if grouped { "E, " } else { "" });
        ensure!(self.grouped == grouped && self.inner == inner, Shape, argument, expected(), self);
        Ok(self)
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

    /// Steps of a microkernel over all of K. Each takes a line of a panel.
    pub fn steps(&self) -> usize {
        self.inner.div_ceil(self.depth())
    }

    /// Values of k in a step.
    pub(crate) fn depth(&self) -> usize {
        self.coding.map_or(format::depth(self.dtype), Coding::depth)
    }

    /// Lines in a panel, with those of its scales.
    pub(crate) fn lines(&self) -> usize {
        self.steps() + self.coding.map_or(0, |coding| coding.scales(self.inner) * coding.scale_lines())
    }

    pub(crate) fn quantises_input(&self) -> bool {
        self.coding.is_some_and(|coding| coding.quant == Quant::W8a8)
    }

    /// The type of the panels that a [`Microkernel`] is given. Codes that multiply floats are expanded to it.
    pub(crate) fn panel_dtype(&self) -> DType {
        if self.quantises_input() { DType::U8 } else { self.dtype }
    }

    /// The type in which kernels read the rows that it multiplies.
    pub(crate) fn input_dtype(&self, isa: Isa) -> DType {
        Microkernel::best(isa, self.panel_dtype()).left
    }

    /// Panels in one group.
    pub fn panels(&self) -> usize {
        self.columns.div_ceil(PANEL)
    }

    /// Where a panel starts in the packed bytes, counting panels through all groups.
    pub(crate) fn panel_offset(&self, panel: usize) -> usize {
        format::HEADER + panel * self.lines() * LINE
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
