//! The right operand, and packing it for good.

use std::ops::Range;

use opwright_core::{Context, Device, Element, Result, Split, View, ViewMut, advise_huge_pages, with_float};
use opwright_simd::Span;

use crate::format::{self, HEADER, PANEL};
use crate::micro::{Kernels, Matrix, STRIP_PANELS, Walk};
use crate::shape::{Form, WeightShape};

/// A plain weight, or a packed one whose header has been checked.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    view: View<'a>,
    shape: WeightShape,
    /// Of a plain weight, in bytes: between groups, columns and values of k.
    strides: [isize; 3],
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
        }
        Ok(Self { view, shape, strides })
    }

    /// Its extents and form.
    pub fn shape(&self) -> &WeightShape {
        &self.shape
    }

    /// Where a step of a column is, or of its panel if the weight is packed.
    pub(super) fn address(&self, group: usize, column: usize, step: usize) -> *const u8 {
        let shape = &self.shape;
        assert!(group < shape.groups && column < shape.columns && step <= shape.steps());
        if shape.form == Form::Packed {
            return self.view.as_ptr().wrapping_add(
                shape.panel_offset(group * shape.panels() + column / PANEL) + step * format::LINE,
            );
        }
        let index = [group, column, step * format::depth(shape.dtype)];
        self.view
            .as_ptr()
            .wrapping_offset(index.iter().zip(self.strides).map(|(&i, stride)| i as isize * stride).sum())
    }

    /// The walk over `steps` of the panels at `starts`.
    pub(super) fn walk(&self, starts: [*const u8; STRIP_PANELS], steps: usize) -> Option<Walk> {
        let straight = Walk::straight(starts, format::LINE as isize);
        match self.shape.form {
            Form::Packed => Some(straight),
            Form::InnerDense => {
                let run = steps.div_ceil(PANEL).max(1);
                Some(Walk {
                    run,
                    jump: self.strides[1].wrapping_sub((run * format::LINE) as isize),
                    ..straight
                })
            }
            Form::ColumnsDense => {
                Some(Walk::down_rows(starts, self.strides[2], format::depth(self.shape.dtype)))
            }
            Form::Scattered => None,
        }
    }

    pub(super) fn inner_stride(&self) -> isize {
        self.strides[2]
    }

    /// Whether `steps` stop short of the half step that ends an odd K.
    pub(super) fn has_whole_steps(&self, steps: &Range<usize>) -> bool {
        steps.end * format::depth(self.shape.dtype) <= self.shape.inner
    }

    /// Part of a plain weight. Panics if the columns are out of range.
    pub(super) fn matrix(&self, group: usize, columns: Range<usize>, steps: Range<usize>) -> Matrix {
        assert!(self.shape.form != Form::Packed && columns.end <= self.shape.columns);
        let depth = format::depth(self.shape.dtype);
        Matrix {
            start: self.address(group, columns.start, steps.start),
            columns: columns.len(),
            column_stride: self.strides[1],
            inner: (steps.end * depth).min(self.shape.inner) - steps.start * depth,
            inner_stride: self.strides[2],
        }
    }

    /// Writes this plain weight in the form of [`mod@format`]. `split` is over all its panels.
    ///
    /// Panics unless `out` has the layout that [`format::encode`] gives.
    pub fn pack(&self, context: &Context, split: Split, out: &mut ViewMut) -> Result<()> {
        let shape = &self.shape;
        assert!(**out == format::encode(shape)? && split.items == shape.groups * shape.panels());
        advise_huge_pages(out.as_mut_ptr(), out.len());
        let len = out.len();
        let mut out = out.reborrow().reshape(&[len])?;
        let bytes = out.row::<u8>(0);
        bytes.slice(0..HEADER).copy_from(Span::from(&format::header(shape)[..]));
        bytes.slice(shape.panel_offset(split.items)..len).clear();

        let kernels = Kernels::new(context.token(), shape.dtype);
        context.for_each(split, |panels| {
            for panel in panels {
                let (group, first) = (panel / shape.panels(), panel % shape.panels() * PANEL);
                let source = self.matrix(group, first..shape.columns.min(first + PANEL), 0..shape.steps());
                // SAFETY: this panel is this task's alone, and has a line for each step of the source.
                unsafe {
                    let to = out
                        .claim_row::<u8>(0)
                        .slice(shape.panel_offset(panel)..shape.panel_offset(panel + 1));
                    kernels.pack(&source, to.as_mut_ptr());
                }
            }
        });
        Ok(())
    }

    /// Writes this packed weight as a plain one, bit for bit. `split` is over the rows of `out`.
    pub fn unpack(&self, context: &Context, split: Split, out: &mut ViewMut) -> Result<()> {
        let (shape, bytes) = (&self.shape, self.view.reshape(&[self.view.len()])?);
        context.for_rows(split, [out], |rows, [out]| {
            with_float!(shape.dtype, T => for row in rows {
                let (group, column) = (row / shape.columns, row % shape.columns);
                let panel = group * shape.panels() + column / PANEL;
                let panel = bytes.row::<u8>(0).slice(shape.panel_offset(panel)..shape.panel_offset(panel + 1)).cast::<T>();
                let to = out.row::<T>(row);
                (0..to.len()).for_each(|k| to.set(k, panel.get(format::position(T::DTYPE, column % PANEL, k))));
            })
        });
        Ok(())
    }
}
