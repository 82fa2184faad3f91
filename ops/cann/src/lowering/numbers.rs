//! Rows of any dtype, for the passes between native kernels. They meet as `f32`, a chunk at a time.

use std::ops::Range;

use add::variants::Quantiser;
use gmm::Activation;
use opwright_core::{DType, RowsMut, Token, with_element, with_float, with_integer};
use opwright_simd::{Float, LANES, Span, SpanMut, dispatch};

use super::Operand;

const CHUNK: usize = 256;

/// A row that is read.
#[derive(Clone, Copy)]
pub(crate) struct Numbers<'a> {
    bytes: Span<'a, u8>,
    dtype: DType,
    reading: Reading,
}

#[derive(Clone, Copy)]
enum Reading {
    Plain,
    /// The same number throughout.
    Constant(f32),
    /// The two fields of a packed scale.
    Scale,
    Offset,
}

impl<'a> Operand<'a> {
    /// One of its rows, which must be dense.
    pub(crate) fn row(&self, row: usize) -> Numbers<'a> {
        let bytes = with_element!(self.dtype(), T => self.view().row::<T>(row).cast());
        Numbers { bytes, dtype: self.dtype(), reading: Reading::Plain }
    }

    /// One element of integers or flags, counted in row-major order.
    pub(crate) fn integer(&self, index: usize) -> i64 {
        let (row, column) = (index / self.width(), index % self.width());
        with_integer!(self.dtype(), T => self.view().get::<T>(row, column).wide())
    }

    /// One element of floats, counted in row-major order.
    pub(crate) fn float(&self, index: usize) -> f32 {
        with_float!(self.dtype(), T => self.view().get::<T>(index / self.width(), index % self.width()).widen())
    }
}

/// Conversions that are the same for every integer type, `i64` among them.
trait Integer {
    fn wide(self) -> i64;
}

impl<T: Into<i64>> Integer for T {
    fn wide(self) -> i64 {
        self.into()
    }
}

impl Numbers<'_> {
    pub(crate) fn all(value: f32) -> Self {
        Self { bytes: Span::from(&[][..]), dtype: DType::F32, reading: Reading::Constant(value) }
    }

    pub(crate) fn len(self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { bytes: self.bytes.slice(range.start * size..range.end * size), ..self }
    }

    /// Floats as they are, and the factors of packed scales.
    pub(crate) fn scales(self) -> Self {
        Self { reading: if self.dtype == DType::I64 { Reading::Scale } else { self.reading }, ..self }
    }

    /// The offsets of packed scales.
    pub(crate) fn offsets(self) -> Self {
        Self { reading: Reading::Offset, ..self }
    }

    pub(crate) fn get(self, index: usize) -> f32 {
        match self.reading {
            Reading::Plain => {
                with_float!(self.dtype, T => self.bytes.cast::<T>().get(index).widen(), _ => {
                    self.integer(index) as f32
                })
            }
            Reading::Constant(value) => value,
            Reading::Scale => f32::from_bits(self.integer(index) as u32 & !0x1fff),
            Reading::Offset => (self.integer(index) << (63 - 45) >> (64 - 9)) as f32,
        }
    }

    #[inline]
    pub(crate) fn integer(self, index: usize) -> i64 {
        let integer = with_integer!(self.dtype, T => self.bytes.cast::<T>().get(index).wide());
        if self.dtype == DType::Bool { (integer != 0).into() } else { integer }
    }

    /// Fills `to` from the element `first` on.
    pub(crate) fn load(self, token: Token, first: usize, to: &mut [f32]) {
        let range = first..first + to.len();
        match (self.reading, self.dtype) {
            (Reading::Constant(value), _) => to.fill(value),
            (Reading::Plain, DType::I8) => widen::<i8>(token, self.bytes.cast().slice(range), to),
            (Reading::Plain, DType::I32) => {
                to.iter_mut()
                    .zip(self.bytes.cast::<i32>().slice(range).iter())
                    .for_each(|(to, from)| *to = from as f32);
            }
            (_, dtype) => {
                with_float!(dtype, T => widen::<T>(token, self.bytes.cast().slice(range), to), _ => {
                    to.iter_mut().zip(range).for_each(|(to, index)| *to = self.get(index));
                })
            }
        }
    }
}

fn widen<T: opwright_simd::Number>(token: Token, from: Span<T>, to: &mut [f32]) {
    dispatch!(token, |simd| SpanMut::from(to).convert_from(simd, from));
}

/// A row that is written.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    token: Token,
    bytes: SpanMut<'a, u8>,
    dtype: DType,
}

impl<'a> Row<'a> {
    pub(super) fn new(token: Token, rows: &'a RowsMut, dtype: DType, row: usize) -> Self {
        Self { token, bytes: with_element!(dtype, T => rows.row::<T>(row).cast()), dtype }
    }

    /// What it holds now.
    pub(crate) fn numbers(self) -> Numbers<'a> {
        Numbers { bytes: *self.bytes, dtype: self.dtype, reading: Reading::Plain }
    }

    pub(crate) fn len(self) -> usize {
        self.numbers().len()
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { bytes: self.bytes.slice(range.start * size..range.end * size), ..self }
    }

    pub(crate) fn clear(self) {
        self.bytes.clear();
    }

    /// Writes one element of floats.
    pub(crate) fn set(self, index: usize, value: f32) {
        with_float!(self.dtype, T => self.bytes.cast().set(index, T::narrow(value)));
    }

    /// Writes one element of integers, which wraps around, or of flags.
    #[inline]
    pub(crate) fn set_integer(self, index: usize, value: i64) {
        let value = if self.dtype == DType::Bool { (value != 0).into() } else { value };
        with_integer!(self.dtype, T => self.bytes.cast().set(index, value as T));
    }

    /// Writes `from`, which is as long. Integers wrap around, and floats are rounded as by [`Row::compute`].
    pub(crate) fn convert(self, from: Numbers) {
        if from.dtype == self.dtype && self.dtype != DType::Bool {
            self.bytes.copy_from(from.bytes);
        } else if from.dtype.is_float() || self.dtype.is_float() {
            self.compute([from], |[value]| value);
        } else {
            (0..self.len()).for_each(|index| self.set_integer(index, from.integer(index)));
        }
    }

    /// Writes a function of each element of `inputs`, rounded to nearest even. As `i8` it saturates.
    #[inline]
    pub(crate) fn compute<const N: usize>(self, inputs: [Numbers; N], function: impl Fn([f32; N]) -> f32) {
        let (mut chunks, mut results) = ([[0.0; CHUNK]; N], [0.0; CHUNK]);
        for first in (0..self.len()).step_by(CHUNK) {
            let len = CHUNK.min(self.len() - first);
            inputs
                .iter()
                .zip(&mut chunks)
                .for_each(|(input, chunk)| input.load(self.token, first, &mut chunk[..len]));
            for (index, result) in results[..len].iter_mut().enumerate() {
                *result = function(std::array::from_fn(|input| chunks[input][index]));
            }
            self.slice(first..first + len).store(&results[..len]);
        }
    }

    fn store(self, values: &[f32]) {
        let values = Span::from(values);
        if self.dtype == DType::I8 {
            Quantiser::new(None, Some(1.0), None).round(self.token, values, self.bytes.cast());
        } else {
            with_float!(self.dtype, T => dispatch!(self.token, |simd| self.bytes.cast::<T>().convert_from(simd, values)));
        }
    }

    /// Applies a function to a row of `f32`.
    pub(crate) fn activate(self, activation: Activation) {
        let values = self.bytes.cast::<f32>();
        dispatch!(self.token, |simd| for at in (0..values.len()).step_by(LANES) {
            values.store(simd, at, activation.apply(simd, values.load(simd, at)));
        });
    }

    /// Writes the codes, of -127 to 127, for a row of floats, and returns their scale.
    pub(crate) fn quantise(self, values: Numbers) -> f32 {
        assert!(self.dtype == DType::I8);
        with_float!(values.dtype, T => Quantiser::default().round(self.token, values.bytes.cast::<T>(), self.bytes.cast()))
    }
}
