//! Everything about a tensor but its address and contents.

use std::fmt;
use std::ops::Range;

use crate::dtype::{DType, Device};
use crate::ensure;
use crate::error::{Error, ErrorKind, Result};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// A tensor's dtype, device, shape and strides.
///
/// Its size and its reach in bytes both fit an `isize`. Strides that address nothing (those of an
/// axis of one, or of an empty tensor) are stored as if dense, so equal layouts compare equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    device: Device,
    rank: u8,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl Layout {
    /// A dense, row-major layout in host memory.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, Shape, "shape", format!("at most {MAX_RANK} axes"), rank);
        let mut layout = Self {
            dtype,
            device: Device::Cpu,
            rank: rank as u8,
            shape: [0; MAX_RANK],
            strides: [0; MAX_RANK],
        };
        let mut count = 1usize;
        for (axis, &extent) in shape.iter().enumerate().rev() {
            (layout.shape[axis], layout.strides[axis]) = (extent, count as isize);
            count = count.saturating_mul(extent.max(1));
        }
        let fits = count <= isize::MAX as usize / dtype.size();
        ensure!(fits, Shape, "shape", "a size in bytes that fits 63 bits", layout);
        Ok(layout)
    }

    /// A layout with strides in elements, which may be zero or negative.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let mut layout = Self::new(dtype, shape)?;
        ensure!(
            strides.len() == shape.len(),
            Shape,
            "strides",
            format!("{} of them", shape.len()),
            strides.len()
        );
        if layout.is_empty() {
            return Ok(layout);
        }
        let (mut reach, mut dense) = (1usize, 1isize);
        for (axis, (&extent, &stride)) in shape.iter().zip(strides).enumerate().rev() {
            layout.strides[axis] = if extent == 1 { dense } else { stride };
            dense = layout.strides[axis].saturating_mul(extent as isize);
            reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(extent - 1));
        }
        let fits = reach <= isize::MAX as usize / dtype.size();
        ensure!(fits, Shape, "strides", "offsets in bytes that fit 63 bits", format!("{strides:?}"));
        Ok(layout)
    }

    /// The same layout on another device.
    #[must_use]
    pub fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// How many axes there are.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank()]
    }

    /// The distance between neighbours along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank()]
    }

    /// How many elements there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The size of a dense copy.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Elements in a row, which is a run along the last axis. A scalar is one row of one.
    #[inline]
    pub fn width(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }

    /// How many rows there are, over all axes but the last.
    #[inline]
    pub fn rows(&self) -> usize {
        self.shape[..self.rank().saturating_sub(1)].iter().product()
    }

    /// Whether the elements of each row are consecutive.
    #[inline]
    pub fn has_dense_rows(&self) -> bool {
        self.strides().last().is_none_or(|&stride| stride == 1)
    }

    /// Whether all elements are consecutive, in row-major order.
    pub fn is_dense(&self) -> bool {
        *self == self.dense()
    }

    /// The dense layout with this dtype, shape and device.
    #[must_use]
    pub fn dense(&self) -> Self {
        let (mut dense, mut count) = (*self, 1);
        for axis in (0..self.rank()).rev() {
            dense.strides[axis] = count as isize;
            count *= self.shape[axis].max(1);
        }
        dense
    }

    /// The dense layout with these rows, each `width` long.
    #[doc(hidden)]
    pub fn with_width(&self, width: usize) -> Result<Self> {
        let mut shape = self.shape;
        shape[self.rank().max(1) - 1] = width;
        Self::new(self.dtype, &shape[..self.rank().max(1)])
    }

    /// The offset of a row's first element. Panics if there is no such row.
    #[doc(hidden)]
    #[inline]
    pub fn row_offset(&self, row: usize) -> isize {
        let (mut rest, mut offset) = (row, 0);
        for axis in (1..self.rank().saturating_sub(1)).rev() {
            offset += (rest % self.shape[axis]) as isize * self.strides[axis];
            rest /= self.shape[axis];
        }
        assert!(rest < if self.rank < 2 { 1 } else { self.shape[0] }, "row outside a tensor");
        offset + rest as isize * self.strides[0]
    }

    /// The bytes that the elements lie within, counted from the element at index zero.
    pub fn reach(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let size = self.dtype.size() as isize;
        self.shape().iter().zip(self.strides()).fold(0..size, |reach, (&extent, &stride)| {
            let last = (extent as isize - 1) * stride * size;
            reach.start + last.min(0)..reach.end + last.max(0)
        })
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let refuse =
            || Error::new(ErrorKind::Shape, "shape", format!("one that broadcasts to {shape:?}"), self);
        let added = Self::new(self.dtype, shape)?.rank().checked_sub(self.rank()).ok_or_else(refuse)?;
        let mut strides = [0; MAX_RANK];
        for (axis, &extent) in self.shape().iter().enumerate() {
            if extent == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if extent != 1 {
                return Err(refuse());
            }
        }
        self.rearranged(shape, &strides)
    }

    /// Exchanges two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.check_axis(first.max(second))?;
        let (mut shape, mut strides) = (self.shape, self.strides);
        shape.swap(first, second);
        strides.swap(first, second);
        self.rearranged(&shape[..self.rank()], &strides)
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let dense = Self::new(self.dtype, shape)?.on(self.device);
        ensure!(dense.len() == self.len(), Shape, "shape", format!("{} elements", self.len()), dense);
        if self.is_empty() {
            return Ok(dense);
        }
        // `left` elements, `stride` apart, remain of the old axes that have been taken so far.
        let mut old = self.shape().iter().zip(self.strides()).rev().filter(|(extent, _)| **extent > 1);
        let (mut strides, mut left, mut stride) = ([0; MAX_RANK], 1, 1isize);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            while left % extent != 0 {
                let (&old_extent, &old_stride) = old.next().expect("the sizes are equal");
                if left == 1 {
                    stride = old_stride;
                }
                let joins = old_stride == stride.saturating_mul(left as isize);
                ensure!(
                    joins,
                    Shape,
                    "strides",
                    format!("ones that allow the shape {shape:?}"),
                    format!("{self:?}")
                );
                left *= old_extent;
            }
            strides[axis] = stride;
            (left, stride) = (left / extent, stride.saturating_mul(extent as isize));
        }
        self.rearranged(shape, &strides)
    }

    /// Keeps `range` of one axis. Also returns the offset of the first element kept.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<(Self, isize)> {
        self.check_axis(axis)?;
        let within = range.start <= range.end && range.end <= self.shape[axis];
        ensure!(within, Index, "range", format!("one within axis {axis} of {self}"), format!("{range:?}"));
        let mut shape = self.shape;
        shape[axis] = range.len();
        let layout = self.rearranged(&shape[..self.rank()], &self.strides)?;
        Ok((layout, if layout.is_empty() { 0 } else { range.start as isize * self.strides[axis] }))
    }

    /// The last two axes at one index of all the others, and the offset of their first element.
    pub(crate) fn matrix(&self, index: &[usize]) -> (Self, isize) {
        let outer = index.len();
        assert!(outer + 2 == self.rank() && index.iter().zip(self.shape).all(|(&i, extent)| i < extent));
        let mut matrix = Self { rank: 2, shape: [0; MAX_RANK], strides: [0; MAX_RANK], ..*self };
        matrix.shape[..2].copy_from_slice(&self.shape()[outer..]);
        matrix.strides[..2].copy_from_slice(&self.strides()[outer..]);
        (matrix, index.iter().zip(self.strides).map(|(&i, stride)| i as isize * stride).sum())
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        ensure!(axis < self.rank(), Index, "axis", format!("one that {self} has"), axis);
        Ok(())
    }

    fn rearranged(&self, shape: &[usize], strides: &[isize; MAX_RANK]) -> Result<Self> {
        Ok(Self::strided(self.dtype, shape, &strides[..shape.len()])?.on(self.device))
    }
}

/// Such as `bf16[2, 3]`.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

/// Adds the strides and the device, where they are not the default.
impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        if !self.is_dense() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        if self.device != Device::Cpu {
            write!(f, " on {}", self.device)?;
        }
        Ok(())
    }
}
