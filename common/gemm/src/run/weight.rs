//! The right operand.

use std::ops::Range;

use opwright_core::{Device, Error, ErrorKind, Result, View};
use opwright_simd::Span;

use super::Source;
use crate::format::{self, HEADER, PANEL};
use crate::micro::{MAX_PANELS, Matrix, Walk};
use crate::shape::{Form, WeightShape};

/// A plain weight, or a packed one whose header has been checked.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    storage: Storage<'a>,
    shape: WeightShape,
    /// In bytes: between groups, columns and values of k. If it is packed or tiled, panels take the columns' place.
    strides: [isize; 3],
    /// The first of the stored columns that it has, and how many are stored.
    first_column: usize,
    stored_columns: usize,
}

#[derive(Clone, Copy)]
enum Storage<'a> {
    /// It has the weight's shape.
    Tensor(View<'a>),
    Source(&'a dyn Source),
}

impl<'a> Weight<'a> {
    /// Opens a weight in host memory. Errors name `argument`.
    pub fn new(argument: &str, view: View<'a>) -> Result<Self> {
        assert!(view.device() == Device::Cpu);
        let (shape, mut strides) = (WeightShape::new(argument, &view)?, [0; 3]);
        if shape.form != Form::Packed {
            let bytes = view.strides().iter().map(|stride| stride.wrapping_mul(shape.dtype.size() as isize));
            strides.iter_mut().rev().zip(bytes.rev()).for_each(|(stride, bytes)| *stride = bytes);
        } else if !view.is_empty() {
            let bytes = view.reshape(&[view.len()])?.row::<u8>(0);
            format::check_header(argument, &shape, bytes.cast::<[u8; HEADER]>().get(0))?;
            let panel_bytes = shape.panel_bytes();
            strides = [shape.panels() * panel_bytes, panel_bytes, 0].map(|bytes| bytes as isize);
        }
        Ok(Self {
            storage: Storage::Tensor(view),
            shape,
            strides,
            first_column: 0,
            stored_columns: shape.columns,
        })
    }

    /// Opens a weight in host memory that has the layout of [`WeightShape::tiled`].
    pub fn tiled(view: View<'a>) -> Self {
        assert!(view.device() == Device::Cpu);
        let shape = WeightShape::tiled(&view);
        let strides =
            std::array::from_fn(|axis| view.strides()[axis].wrapping_mul(shape.dtype.size() as isize));
        Self {
            storage: Storage::Tensor(view),
            shape,
            strides,
            first_column: 0,
            stored_columns: shape.columns,
        }
    }

    /// Some of its output channels, for products. They start at a panel, as [`WeightShape::channels`] requires.
    pub fn channels(self, columns: Range<usize>) -> Self {
        assert!(self.source().is_none() && columns.start.is_multiple_of(PANEL));
        assert!(columns.start <= columns.end && columns.end <= self.shape.columns);
        let shape = WeightShape { columns: columns.len(), ..self.shape };
        Self { shape, first_column: self.first_column + columns.start, ..self }
    }

    /// A weight that is read through `source`. Its shape is from [`WeightShape::sourced`].
    pub fn sourced(shape: WeightShape, source: &'a dyn Source) -> Result<Self> {
        assert!(shape.form == Form::Scattered);
        Ok(Self {
            storage: Storage::Source(source),
            shape,
            strides: [0; 3],
            first_column: 0,
            stored_columns: shape.columns,
        })
    }

    /// The tensor that holds it. Fails if it is tiled, or read through a [`Source`].
    pub(super) fn tensor(&self) -> Result<&View<'a>> {
        assert!(self.shape.columns == self.stored_columns);
        match &self.storage {
            Storage::Tensor(view) if self.shape.form != Form::Tiled => Ok(view),
            _ => Err(Error::new(ErrorKind::Unsupported, "weight", "a tensor", "one in another format")),
        }
    }

    pub(super) fn source(&self) -> Option<&'a dyn Source> {
        if let Storage::Source(source) = self.storage { Some(source) } else { None }
    }

    /// For each of a group's codes in turn, the k that it belongs to, if they are stored in another order.
    pub(super) fn permutation(&self, group: usize) -> Option<Span<'a, u32>> {
        let shape = WeightShape { columns: self.stored_columns, ..self.shape };
        let (Storage::Tensor(view), true) = (self.storage, shape.blocks()?.permuted) else { return None };
        let bytes = view.reshape(&[view.len()]).expect("a packed weight is dense").row::<u8>(0);
        let indices = bytes.slice(shape.permutation_offset()..bytes.len()).cast();
        Some(indices.slice(group * shape.inner..(group + 1) * shape.inner))
    }

    /// Whether its products are `i32`, and take no epilogue.
    pub(super) fn sums_exactly(&self) -> bool {
        self.source().is_some() && self.shape.quantises_input()
    }

    /// Its extents and form.
    pub fn shape(&self) -> &WeightShape {
        &self.shape
    }

    /// Where a step of a column is, or of its panel if the weight is packed. Scales count as part of
    /// the first step that they serve. It is null for a [`Source`].
    pub(super) fn address(&self, group: usize, column: usize, step: usize) -> *const u8 {
        let shape = &self.shape;
        assert!(group < shape.groups && column < shape.columns && step <= shape.steps());
        let Storage::Tensor(view) = &self.storage else { return std::ptr::null() };
        let column = self.first_column + column;
        if shape.form == Form::Packed {
            let within = shape.coding.map_or(step * format::LINE, |coding| coding.bytes_before(step));
            let [group_bytes, panel_bytes, _] = self.strides.map(|bytes| bytes as usize);
            let panel = HEADER + group * group_bytes + column / PANEL * panel_bytes;
            return view.as_ptr().wrapping_add(panel + within);
        }
        assert!(shape.form != Form::Tiled || column.is_multiple_of(PANEL));
        let across = if shape.form == Form::Tiled { column / PANEL } else { column };
        let index = [group, across, step * format::depth(shape.dtype)];
        view.as_ptr()
            .wrapping_offset(index.iter().zip(self.strides).map(|(&i, stride)| i as isize * stride).sum())
    }

    /// The bytes from one panel of a packed weight to the next.
    pub(super) fn panel_stride(&self) -> usize {
        self.strides[1] as usize
    }

    /// The walk over `steps` of the panels at `starts`. They are `paired` if each odd one follows the one before.
    pub(super) fn walk(&self, starts: [*const u8; MAX_PANELS], steps: usize, paired: bool) -> Option<Walk> {
        let straight = Walk::straight(starts, format::LINE as isize);
        match self.shape.form {
            Form::Packed | Form::Tiled => Some(straight),
            Form::InnerDense => {
                let run = steps.div_ceil(PANEL).max(1);
                Some(Walk {
                    run,
                    jump: self.strides[1].wrapping_sub((run * format::LINE) as isize),
                    ..straight
                })
            }
            Form::ColumnsDense if !paired => Some(Walk {
                lines_in_step: format::depth(self.shape.dtype),
                ..Walk::straight(starts, self.strides[2])
            }),
            Form::ColumnsDense => {
                Some(Walk::down_rows(starts, self.strides[2], format::depth(self.shape.dtype)))
            }
            Form::Scattered => None,
        }
    }

    /// The walk over the columns that follow `source` in memory, which are nearly always those that inner
    /// products need next.
    pub(super) fn walk_after(&self, source: &Matrix) -> Walk {
        /// The bytes that each stream should cover at least, for the hardware's prefetcher to join in.
        const LONG_RUN: usize = 8 << 10;
        let stride = source.column_stride;
        let column_bytes = source.inner * self.shape.dtype.size();
        // A stream takes this many columns in one run.
        let run = if stride == column_bytes as isize {
            LONG_RUN
                .div_ceil(column_bytes.max(1))
                .next_power_of_two()
                .min(source.columns.div_ceil(Walk::STREAMS))
        } else {
            1
        };
        let after = |runs: usize| stride.wrapping_mul((run * runs) as isize);
        let starts =
            std::array::from_fn(|stream| source.start.wrapping_offset(after(Walk::STREAMS + stream)));
        Walk::along_rows(starts, run * column_bytes, after(Walk::STREAMS))
    }

    pub(super) fn inner_stride(&self) -> isize {
        self.strides[2]
    }

    /// Whether `steps` stop short of the half step that ends an odd K.
    pub(super) fn has_whole_steps(&self, steps: &Range<usize>) -> bool {
        steps.end * format::depth(self.shape.dtype) <= self.shape.inner
    }

    /// Part of a plain weight, or a panel of a tiled one. Panics for any other, or if the columns are out of range.
    pub(super) fn matrix(&self, group: usize, columns: Range<usize>, steps: Range<usize>) -> Matrix {
        assert!(
            self.source().is_none() && self.shape.form != Form::Packed && columns.end <= self.shape.columns
        );
        let is_tiled = self.shape.form == Form::Tiled;
        assert!(!is_tiled || columns.len() <= PANEL);
        let depth = format::depth(self.shape.dtype);
        Matrix {
            start: self.address(group, columns.start, steps.start),
            columns: columns.len(),
            column_stride: if is_tiled { self.shape.dtype.size() as isize } else { self.strides[1] },
            inner: (steps.end * depth).min(self.shape.inner) - steps.start * depth,
            inner_stride: self.strides[2],
        }
    }
}
