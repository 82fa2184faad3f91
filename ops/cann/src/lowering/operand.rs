//! Tensors and lists, with or without their addresses.

use std::fmt;
use std::ops::{Deref, Range};

use opwright_core::{DType, Error, ErrorKind, Layout, MAX_RANK, Result, View};

/// An argument or a piece of scratch memory. It dereferences to its layout.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a>(Form<'a>);

#[derive(Clone, Copy)]
enum Form<'a> {
    Planned(Layout),
    Running(View<'a>),
}

/// Gives an operand methods that layouts and views both have.
macro_rules! rearrangements {
    ($($method:ident($($argument:ident: $type:ty),+);)+) => {$(
        pub(crate) fn $method(self, $($argument: $type),+) -> Result<Self> {
            match self.0 {
                Form::Planned(layout) => layout.$method($($argument),+).map(Self::planned),
                Form::Running(view) => view.$method($($argument),+).map(Self::running),
            }
        }
    )+};
}

impl<'a> Operand<'a> {
    pub(crate) fn planned(layout: Layout) -> Self {
        Self(Form::Planned(layout))
    }

    pub(crate) fn running(view: View<'a>) -> Self {
        Self(Form::Running(view))
    }

    rearrangements! {
        reshape(shape: &[usize]);
        transpose(first: usize, second: usize);
        broadcast_to(shape: &[usize]);
    }

    pub(crate) fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        match self.0 {
            Form::Planned(layout) => layout.slice(axis, range).map(|(layout, _)| Self::planned(layout)),
            Form::Running(view) => view.slice(axis, range).map(Self::running),
        }
    }

    /// Inserts an axis of one.
    pub(crate) fn with_axis(self, axis: usize) -> Result<Self> {
        let mut shape = [1; MAX_RANK + 1];
        shape[..axis].copy_from_slice(&self.shape()[..axis]);
        shape[axis + 1..=self.rank()].copy_from_slice(&self.shape()[axis..]);
        self.reshape(&shape[..=self.rank()])
    }

    /// Each row as a Toeplitz matrix of 1 to `width` rows, whose element `(i, j)` is the row's `j - i + rows - 1`.
    pub(crate) fn toeplitz(self, rows: usize) -> Result<Self> {
        let last = self.rank() - 1;
        assert!((1..=self.width()).contains(&rows));
        let first_row = self.slice(last, rows - 1..self.width())?.with_axis(last)?;
        let rank = first_row.rank();
        let mut shape = [0; MAX_RANK];
        shape[..rank].copy_from_slice(first_row.shape());
        shape[last] = rows;
        let mut strides = [0; MAX_RANK];
        strides[..rank].copy_from_slice(first_row.strides());
        strides[last] = -self.strides()[last];
        let layout = Layout::strided(self.dtype(), &shape[..rank], &strides[..rank])?;
        Ok(match first_row.0 {
            Form::Planned(_) => Self::planned(layout),
            // SAFETY: each row starts one element before the one above it, and the last where the tensor's does.
            Form::Running(view) => Self::running(unsafe { View::from_raw(view.as_ptr(), layout) }),
        })
    }

    /// The same memory as `u8`. Its consecutive axis, one of the last two, grows.
    pub(crate) fn bytes(self) -> Result<Self> {
        let (rank, size, mut shape, mut strides) =
            (self.rank(), self.dtype().size(), [0; MAX_RANK], [0; MAX_RANK]);
        let Some(consecutive) = (0..rank).rev().take(2).find(|&axis| self.strides()[axis] == 1) else {
            return Err(Error::new(
                ErrorKind::Shape,
                "strides",
                "a stride of 1 on one of the last two axes",
                format!("{:?}", *self),
            ));
        };
        shape[..rank].copy_from_slice(self.shape());
        strides
            .iter_mut()
            .zip(self.strides())
            .for_each(|(bytes, stride)| *bytes = stride.wrapping_mul(size as isize));
        (shape[consecutive], strides[consecutive]) = (shape[consecutive] * size, 1);
        let layout = Layout::strided(DType::U8, &shape[..rank], &strides[..rank])?;
        Ok(match self.0 {
            Form::Planned(_) => Self::planned(layout),
            // SAFETY: the layout has exactly the bytes of the view's elements.
            Form::Running(view) => Self::running(unsafe { View::from_raw(view.as_ptr(), layout) }),
        })
    }

    /// Its contents. Panics outside a step.
    #[inline]
    pub(crate) fn view(&self) -> &View<'a> {
        match &self.0 {
            Form::Planned(_) => panic!("a lowering has read a tensor outside a step"),
            Form::Running(view) => view,
        }
    }
}

impl Deref for Operand<'_> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        match &self.0 {
            Form::Planned(layout) => layout,
            Form::Running(view) => view,
        }
    }
}

impl fmt::Display for Operand<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// A list of tensors. They have any strides, unless it is from [`Steps::densify`](super::Steps::densify).
#[derive(Clone, Copy)]
pub(crate) struct List<'a> {
    layouts: &'a [Layout],
    views: &'a [View<'a>],
    /// Stand-ins for the members whose rows are not dense, end to end.
    pub(super) copies: Option<Operand<'a>>,
}

impl<'a> List<'a> {
    pub(crate) fn planned(layouts: &'a [Layout]) -> Self {
        Self { layouts, views: &[], copies: None }
    }

    pub(crate) fn running(views: &'a [View<'a>]) -> Self {
        Self { layouts: &[], views, copies: None }
    }

    pub(crate) fn len(&self) -> usize {
        self.layouts.len() + self.views.len()
    }

    /// Panics if there is no such member.
    pub(crate) fn get(&self, index: usize) -> Operand<'a> {
        let member = self.original(index);
        let Some(copies) = self.copies.filter(|_| !member.has_dense_rows()) else { return member };
        let first = self.strided_len(index);
        let copy = copies.slice(0, first..first + member.len()).and_then(|copy| copy.reshape(member.shape()));
        copy.expect("the copies have room for every member")
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Operand<'a>> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    pub(super) fn original(&self, index: usize) -> Operand<'a> {
        self.views
            .get(index)
            .map_or_else(|| Operand::planned(self.layouts[index]), |&view| Operand::running(view))
    }

    /// The elements of the first `count` members that need a stand-in.
    pub(super) fn strided_len(&self, count: usize) -> usize {
        let strided = (0..count).map(|index| self.original(index)).filter(|member| !member.has_dense_rows());
        strided.fold(0, |len, member| len.saturating_add(member.len()))
    }
}
