//! Making panels: of sixteen columns of a plain matrix, or of a narrower panel.

use opwright_core::Element;
use opwright_simd::{Float, FloatKind, LANES, Simd, Vector};

use crate::format::{self, PANEL};

/// Part of a plain weight.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    /// The first element of the first column.
    pub(crate) start: *const u8,
    /// How many columns there are.
    pub(crate) columns: usize,
    /// The bytes from a column to the next.
    pub(crate) column_stride: isize,
    /// How many values of k there are.
    pub(crate) inner: usize,
    /// The bytes from a k to the next.
    pub(crate) inner_stride: isize,
}

impl Matrix {
    #[inline(always)]
    fn at<T>(&self, column: usize, k: usize) -> *const T {
        self.start
            .wrapping_offset(column as isize * self.column_stride + k as isize * self.inner_stride)
            .cast()
    }
}

/// # Safety
/// The processor must have `S`; the rest is as for [`VectorKernel::pack`](super::VectorKernel::pack).
pub(super) unsafe fn panel<S: Simd, T: Float + Element>(source: &Matrix, panel: *mut u8) {
    let size = size_of::<T>() as isize;
    // SAFETY: every routine keeps to the elements of `source` and to their lines of `panel`.
    unsafe {
        let simd = S::assume();
        let done = simd.vectorize(
            #[inline(always)]
            || match *source {
                Matrix { columns: PANEL, inner_stride, .. } if inner_stride == size => {
                    transposing::<S, T>(simd, source, PANEL, panel)
                }
                Matrix { columns, inner_stride, .. } if inner_stride == size => {
                    transposing::<S, T>(simd, source, columns, panel)
                }
                Matrix { columns: PANEL, column_stride, .. } if column_stride == size => {
                    copying::<S, T>(simd, source, panel)
                }
                _ => 0,
            },
        );
        for k in done..source.inner.next_multiple_of(format::depth(T::DTYPE)) {
            for column in 0..PANEL {
                let inside = column < source.columns && k < source.inner;
                let element = if inside { source.at::<T>(column, k).read_unaligned() } else { T::zeroed() };
                panel.cast::<T>().add(format::position(T::DTYPE, column, k)).write_unaligned(element);
            }
        }
    }
}

/// # Safety
/// The processor must have `S`; the rest is as for [`VectorKernel::widen`](super::VectorKernel::widen).
pub(super) unsafe fn widen<S: Simd, T: Float>(panel: *const u8, steps: usize, to: *mut u8) {
    // SAFETY: a step reads one line, and writes two.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || {
                for at in (0..steps).map(|step| step * 2 * PANEL) {
                    let (from, to) = (panel.cast::<T>().add(at), to.cast::<f32>().add(at));
                    let (even, odd) = match T::KIND {
                        FloatKind::Bf16 => simd.load::<f32>(from.cast()).unzip_bf16(),
                        _ => (simd.load(from), simd.load(from.add(PANEL))),
                    };
                    simd.store(to, even);
                    simd.store(to.add(PANEL), odd);
                }
            },
        );
    }
}

/// For `columns`, the source's, that are consecutive along K. Returns how many values of k it has packed.
#[inline(always)]
unsafe fn transposing<S: Simd, T: Float>(simd: S, source: &Matrix, columns: usize, panel: *mut u8) -> usize {
    // A pair of bf16 moves as one lane. f16 goes through f32, which is exact.
    let paired = T::KIND == FloatKind::Bf16;
    let per_square = if paired { 2 * LANES } else { LANES };
    let whole = source.inner / per_square * per_square;
    for k in (0..whole).step_by(per_square) {
        let mut square = [simd.zero(); LANES];
        // SAFETY: these columns of a whole square lie within the source, and the square within the panel.
        unsafe {
            for (column, vector) in square.iter_mut().enumerate() {
                *vector = if column >= columns {
                    simd.zero()
                } else if paired {
                    simd.load::<f32>(source.at(column, k))
                } else {
                    simd.load::<T>(source.at(column, k))
                };
            }
            Vector::transpose(&mut square);
            let to = panel.cast::<T>().add(k * PANEL);
            for (i, &vector) in square.iter().enumerate() {
                if paired {
                    simd.store(to.cast::<f32>().add(i * PANEL), vector)
                } else {
                    simd.store(to.add(i * PANEL), vector)
                }
            }
        }
    }
    whole
}

/// For columns that are neighbours in memory. Returns how many values of k it has packed.
#[inline(always)]
unsafe fn copying<S: Simd, T: Float>(simd: S, source: &Matrix, panel: *mut u8) -> usize {
    let row_bytes = PANEL * size_of::<T>();
    let whole = source.inner / 2 * 2;
    for k in (0..whole).step_by(2) {
        // SAFETY: rows `k` and `k + 1` lie within the source, and so within the panel.
        unsafe {
            let to = panel.add(k * row_bytes);
            if T::KIND == FloatKind::Bf16 {
                simd.store(to.cast::<f32>(), simd.load_pairs(source.at(0, k), source.at(0, k + 1)));
            } else {
                to.copy_from_nonoverlapping(source.at(0, k), row_bytes);
                to.add(row_bytes).copy_from_nonoverlapping(source.at(0, k + 1), row_bytes);
            }
        }
    }
    whole
}
