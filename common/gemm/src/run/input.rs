//! The left operand.

use opwright_core::{Arena, Context, DType, Result, View, ViewMut, bf16, with_float};
use opwright_simd::dispatch;

use crate::format;
use crate::shape::WeightShape;
use crate::tiling::{InputBuffer, InputTiling};

/// Rows in the form that kernels read, perhaps picked by index.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Two axes, with dense rows in host memory. Elements past K are zero.
    view: View<'a>,
    picks: Option<&'a [u32]>,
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
    pub fn slice(self, rows: std::ops::Range<usize>) -> Result<Self> {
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
        self.view.width() >= weight.steps() * format::depth(weight.dtype)
    }

    /// Panics if there is no such row.
    #[inline]
    pub(super) fn row(&self, row: usize) -> *const u8 {
        let row = self.picks.map_or(row, |picks| picks[row] as usize);
        self.view.as_ptr().wrapping_offset(self.view.row_offset(row) * self.dtype().size() as isize)
    }
}

impl InputBuffer {
    /// Takes the buffer from the workspace, and has `fill` write `inner` elements of each row.
    pub fn fill<'a>(
        &self,
        inner: usize,
        workspace: &mut Arena<'a>,
        fill: impl FnOnce(ViewMut, &mut Arena<'a>),
    ) -> Result<Input<'a>> {
        let mut padded = ViewMut::from_bytes(workspace.take(self.region), self.layout)?;
        if inner % 2 == 1 {
            // The last step reads one element more, against a zero weight. A NaN there would spread.
            with_float!(padded.dtype(), T => (0..padded.rows()).for_each(|row| padded.row::<T>(row).slice(inner..inner + 1).clear()));
        }
        fill(padded.reborrow().slice(1, 0..inner)?, workspace);
        Ok(Input::new(padded.into()))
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
        let Some((buffer, split)) = &self.converted else {
            return Ok(Input::new(x.reshape(&[x.rows(), x.width()])?));
        };
        buffer.fill(x.width(), workspace, |mut to, _| {
            let widens = to.dtype() == DType::F32;
            context.for_rows(*split, [&mut to], |rows, [to]| {
                if widens {
                    with_float!(x.dtype(), T => dispatch!(context.token(), |simd| for row in rows {
                        to.row::<f32>(row).convert_from(simd, x.row::<T>(row));
                    }));
                } else {
                    rows.for_each(|row| to.row::<bf16>(row).copy_from(x.row(row)));
                }
            });
        })
    }
}
