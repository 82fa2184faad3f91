//! The left operand.

use std::ops::Range;

use opwright_core::{Arena, Context, DType, Result, Split, View, ViewMut, bf16, with_float};
use opwright_simd::{LANES, Number, Simd, Span, SpanMut, Vector, dispatch, math};

use crate::shape::WeightShape;
use crate::tiling::input::{InputBuffer, InputTiling, ROW_SCALE_BYTES, Rows};

/// Rows in the form that kernels read, perhaps picked by index.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Two axes, with dense rows in host memory. Elements past K are zero, to the end of a step.
    /// A quantised row ends in its [`RowScale`].
    view: View<'a>,
    picks: Option<&'a [u32]>,
}

/// What a quantised row needs beside its codes.
#[derive(Clone, Copy)]
pub(super) struct RowScale {
    pub(super) scale: f32,
    /// The sum of the codes, with which the weight's offsets are multiplied.
    pub(super) sum: i32,
}

impl<'a> Input<'a> {
    fn new(view: View<'a>) -> Self {
        assert!(view.rank() == 2 && view.has_dense_rows() && view.device() == opwright_core::Device::Cpu);
        Self { view, picks: None }
    }

    /// The rows with these indices, in this order. Nothing is copied.
    #[must_use]
    pub fn gather(self, picks: &'a [u32]) -> Self {
        Self { picks: Some(picks), ..self }
    }

    /// Keeps a range of the rows of an input that is not gathered.
    pub fn slice(self, rows: Range<usize>) -> Result<Self> {
        assert!(self.picks.is_none());
        Ok(Self::new(self.view.slice(0, rows)?))
    }

    pub(super) fn rows(&self) -> usize {
        self.picks.map_or(self.view.rows(), <[u32]>::len)
    }

    pub(super) fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// Whether each row has an element for every step over `weight`.
    pub(super) fn covers(&self, weight: &WeightShape) -> bool {
        self.view.width() >= weight.input_width()
    }

    #[inline]
    fn pick(&self, row: usize) -> usize {
        self.picks.map_or(row, |picks| picks[row] as usize)
    }

    /// Panics if there is no such row.
    #[inline]
    pub(super) fn row(&self, row: usize) -> *const u8 {
        let row = self.pick(row);
        assert!(row < self.view.shape()[0], "row outside the input");
        self.view
            .as_ptr()
            .wrapping_offset(row as isize * self.view.strides()[0] * self.dtype().size() as isize)
    }

    /// Some bytes of a row. Panics if it lacks them.
    #[inline(always)]
    pub(super) fn bytes(&self, row: usize, bytes: Range<usize>) -> Span<'a, u8> {
        // SAFETY: `row` checks that the row exists, and it is dense.
        unsafe { Span::from_raw(self.row(row), self.view.width() * self.dtype().size()) }.slice(bytes)
    }

    /// Panics unless the rows are quantised.
    #[inline(always)]
    pub(super) fn row_scale(&self, row: usize) -> RowScale {
        assert!(!self.dtype().is_float());
        let end = self.view.width() * self.dtype().size();
        let [scale, sum] = self.bytes(row, end - ROW_SCALE_BYTES..end).cast::<[i32; 2]>().get(0);
        RowScale { scale: f32::from_bits(scale as u32), sum }
    }
}

impl Rows {
    /// Takes the first `count` from the workspace. A last step reads past `inner`, where a NaN would spread, so
    /// that part is cleared.
    fn take<'a>(&self, count: usize, inner: usize, workspace: &mut Arena<'a>) -> Result<ViewMut<'a>> {
        let (bytes, size) = (workspace.take(self.region), self.layout.dtype().size());
        if inner < self.padded {
            let rows = bytes.chunks_exact_mut(self.layout.width() * size);
            rows.take(count).for_each(|row| row[inner * size..self.padded * size].fill(0));
        }
        let all = ViewMut::from_bytes(bytes, self.layout)?;
        if count == all.rows() { Ok(all) } else { all.slice(0, 0..count) }
    }

    /// Fills `to` with the rows of `x` from `first` on.
    fn convert(&self, context: &Context, x: &View, first: usize, to: &mut ViewMut) {
        let dtype = to.dtype();
        let split = Split { items: to.rows(), tasks: self.split.tasks.min(to.rows()), ..self.split };
        context.for_rows(split, [to], |rows, [to]| {
            if dtype == DType::Bf16 {
                return rows
                    .for_each(|row| to.row::<bf16>(row).slice(0..x.width()).copy_from(x.row(first + row)));
            }
            let words = dtype == DType::I16;
            let bytes = |row| if words { to.row::<i16>(row).cast() } else { to.row::<u8>(row) };
            with_float!(x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
                match (dtype, x.row::<T>(first + row)) {
                    (DType::F32, x) => to.row::<f32>(row).convert_from(simd, x),
                    (_, x) => quantise_row(simd, x, math::byte_scale(simd, x), bytes(row), words),
                }
            }), _ => dispatch!(context.token(), |simd| for row in rows {
                quantise_row(simd, x.row::<i8>(first + row), 1.0, bytes(row), words);
            }))
        });
    }
}

/// Writes `x / scale` as words or as bytes, and the [`RowScale`]. Bytes go in the order of a weight's.
#[inline(always)]
fn quantise_row<S: Simd, T: Number>(simd: S, x: Span<T>, scale: f32, to: SpanMut<u8>, words: bool) {
    let (inverse, mut totals) = (simd.splat(scale.recip()), simd.zero());
    for at in (0..x.len()).step_by(LANES) {
        let value = x.load(simd, at) * inverse;
        totals = totals + math::round(simd, value);
        let codes = math::round_to_integers(simd, value);
        let (mut wide, mut narrow) = ([0i16; LANES], [0i8; LANES]);
        for k in 0..LANES {
            (wide[k], narrow[k]) = (codes[k] as i16, codes[k / 4 * 4 + [0, 2, 1, 3][k % 4]] as i8);
        }
        if words { to.cast().set(at / LANES, wide) } else { to.cast().set(at / LANES, narrow) }
    }
    // Codes that are summed here stay below 2^24, and so exact.
    to.cast::<[i32; 2]>()
        .set(to.len() / ROW_SCALE_BYTES - 1, [scale.to_bits() as i32, totals.reduce_sum() as i32]);
}

impl InputBuffer {
    /// Takes the buffer from the workspace, and has `fill` write `inner` floats of each row.
    pub fn fill<'a>(
        &self,
        context: &Context,
        inner: usize,
        workspace: &mut Arena<'a>,
        fill: impl FnOnce(ViewMut, &mut Arena<'a>),
    ) -> Result<Input<'a>> {
        self.fill_block(context, [self.rows.layout.rows(), inner], workspace, fill)
    }

    /// As [`InputBuffer::fill`], for its first `count` rows.
    pub fn fill_block<'a>(
        &self,
        context: &Context,
        [count, inner]: [usize; 2],
        workspace: &mut Arena<'a>,
        fill: impl FnOnce(ViewMut, &mut Arena<'a>),
    ) -> Result<Input<'a>> {
        let mut rows = self.rows.take(count, inner, workspace)?;
        if let Some(floats) = &self.floats {
            let mut floats = floats.take(count, inner, workspace)?.slice(1, 0..inner)?;
            fill(floats.reborrow(), workspace);
            self.rows.convert(context, &floats.view(), 0, &mut rows);
        } else {
            fill(rows.reborrow().slice(1, 0..inner)?, workspace);
        }
        Ok(Input::new(rows.into()))
    }
}

impl InputTiling {
    /// The rows of the `x` that was tiled, converted if they have to be.
    pub fn prepare<'a>(
        &self,
        context: &Context,
        x: View<'a>,
        workspace: &mut Arena<'a>,
    ) -> Result<Input<'a>> {
        self.prepare_block(context, x, 0..x.rows(), workspace)
    }

    /// As [`InputTiling::prepare`], for one block of the rows.
    pub fn prepare_block<'a>(
        &self,
        context: &Context,
        x: View<'a>,
        block: Range<usize>,
        workspace: &mut Arena<'a>,
    ) -> Result<Input<'a>> {
        let Some(converted) = &self.converted else {
            let all = Input::new(x.reshape(&[x.rows(), x.width()])?);
            return if block == (0..x.rows()) { Ok(all) } else { all.slice(block) };
        };
        let mut rows = converted.take(block.len(), x.width(), workspace)?;
        converted.convert(context, &x, block.start, &mut rows);
        Ok(Input::new(rows.into()))
    }
}
