//! The inner-product microkernel: both operands are loaded along K, and lanes are summed at the end.

use opwright_simd::{LANES, Number, Simd, Vector};

use super::prefetch::Prefetch;
use super::vector::{MAX_ROWS, accumulators};
use crate::format::LINE;

/// The most columns in flight, each a stream from memory.
pub(super) const COLUMNS: usize = 4;

/// The bytes of a short column.
const SHORT: usize = 2048;

/// The height of the tallest tile, which has two columns.
pub(super) fn rows(accumulators: usize) -> usize {
    (accumulators / 2).clamp(1, MAX_ROWS)
}

/// The columns that a tile of so many rows takes at once.
pub(super) const fn columns(accumulators: usize, rows: usize) -> usize {
    if rows * COLUMNS <= accumulators { COLUMNS } else { 2 }
}

pub(super) struct Dots<'a> {
    pub(super) left: [*const u8; MAX_ROWS],
    pub(super) right: *const u8,
    /// Where each column is, from `right`.
    pub(super) offsets: &'a [isize],
    pub(super) inner: usize,
    pub(super) sums: *mut f32,
    /// The sums from a row to the next.
    pub(super) stride: usize,
    pub(super) prefetch: Prefetch,
}

pub(super) type DotsKernel = unsafe fn(&mut Dots);

pub(super) const fn table<S: Simd, T: Number>() -> [DotsKernel; MAX_ROWS] {
    [
        kernel::<S, T, 1>,
        kernel::<S, T, 2>,
        kernel::<S, T, 3>,
        kernel::<S, T, 4>,
        kernel::<S, T, 5>,
        kernel::<S, T, 6>,
    ]
}

/// # Safety
/// The processor must have `S`, and `dots` must describe `R` rows of valid memory.
unsafe fn kernel<S: Simd, T: Number, const R: usize>(dots: &mut Dots) {
    if const { R * 2 > accumulators(S::REGISTERS) } {
        unreachable!("a tile that does not fit the registers");
    }
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || {
                if const { columns(accumulators(S::REGISTERS), R) == COLUMNS } {
                    all_columns::<S, T, R, COLUMNS>(simd, dots);
                } else {
                    all_columns::<S, T, R, 2>(simd, dots);
                }
            },
        );
    }
}

/// Whether vectors hold 32 bf16 as they are. Otherwise the left operand is `f32`, and the right is widened.
const fn paired<S: Simd, T: Number>() -> bool {
    S::BF16_DOT && T::BF16
}

#[inline(always)]
unsafe fn all_columns<S: Simd, T: Number, const R: usize, const C: usize>(simd: S, dots: &mut Dots) {
    let left: [*const u8; R] = std::array::from_fn(|row| dots.left[row]);
    let Dots { right: start, offsets: all, inner, sums: homes, stride, mut prefetch, .. } = *dots;
    for (offsets, first) in all.chunks(C).zip((0..).step_by(C)) {
        // Columns past the last repeat it. Storing them too keeps the loop free of calls and spills.
        let mut right = [start; C];
        for (index, column) in right.iter_mut().enumerate() {
            *column = start.wrapping_offset(offsets[index.min(offsets.len() - 1)]);
        }
        // Short columns end before the hardware has noticed them, so each fetches the one that will take its place.
        let ahead = match all.get(first + C) {
            Some(next) if inner * size_of::<T>() <= SHORT => next.wrapping_sub(offsets[0]),
            _ => SHORT as isize / 4,
        };
        // SAFETY: the caller vouches for every row and column.
        let sums = unsafe { some_columns::<S, T, R, C>(simd, left, right, inner, ahead, &mut prefetch) };
        for (row, sums) in sums.iter().enumerate() {
            let mut four = [simd.zero(); 4];
            four[..C].copy_from_slice(sums);
            let (totals, home) = (Vector::reduce_sums(four), homes.wrapping_add(row * stride + first));
            // SAFETY: a row of sums has room for a whole number of `COLUMNS`, which `C` divides.
            unsafe { home.copy_from_nonoverlapping(totals.as_ptr(), C) };
        }
    }
    dots.prefetch = prefetch;
}

#[inline(always)]
unsafe fn some_columns<S: Simd, T: Number, const R: usize, const C: usize>(
    simd: S,
    left: [*const u8; R],
    right: [*const u8; C],
    inner: usize,
    ahead: isize,
    prefetch: &mut Prefetch,
) -> [[S::Vector; C]; R] {
    let per_vector = if paired::<S, T>() { 2 * LANES } else { LANES };
    let per_line = LINE / size_of::<T>();
    let mut sums = [[simd.zero(); C]; R];
    let mut k = 0;
    // SAFETY: each step covers elements from `k` up to at most `inner`.
    unsafe {
        prefetch.during(
            inner / per_line,
            #[inline(always)]
            || {
                for column in right {
                    opwright_simd::prefetch(column.cast::<T>().wrapping_add(k).wrapping_byte_offset(ahead));
                }
                for _ in 0..per_line / per_vector {
                    step::<S, T, R, C>(simd, left, right, k, None, &mut sums);
                    k += per_vector;
                }
            },
        );
        while k < inner {
            let count = Some(inner - k).filter(|&count| count < per_vector);
            step::<S, T, R, C>(simd, left, right, k, count, &mut sums);
            k += per_vector;
        }
    }
    sums
}

/// Adds the products of one vector of elements from `k`, or of the first `count` of them.
#[inline(always)]
unsafe fn step<S: Simd, T: Number, const R: usize, const C: usize>(
    simd: S,
    left: [*const u8; R],
    right: [*const u8; C],
    k: usize,
    count: Option<usize>,
    sums: &mut [[S::Vector; C]; R],
) {
    let mut columns = [simd.zero(); C];
    for (vector, column) in columns.iter_mut().zip(right) {
        // SAFETY: the caller vouches for these elements.
        *vector = unsafe { load::<S, T>(simd, column.cast::<T>().add(k), count) };
    }
    for (row, sums) in left.into_iter().zip(sums) {
        // SAFETY: the caller vouches for these elements.
        let row = unsafe {
            if paired::<S, T>() {
                load::<S, T>(simd, row.cast::<T>().add(k), count)
            } else {
                load::<S, f32>(simd, row.cast::<f32>().add(k), count)
            }
        };
        for (sum, &column) in sums.iter_mut().zip(&columns) {
            *sum = if paired::<S, T>() { sum.dot_bf16(row, column) } else { row.mul_add(column, *sum) };
        }
    }
}

#[inline(always)]
unsafe fn load<S: Simd, T: Number>(simd: S, from: *const T, count: Option<usize>) -> S::Vector {
    // SAFETY: the caller vouches for a whole vector of elements, or for `count`.
    unsafe {
        match (paired::<S, T>(), count) {
            (false, None) => T::load(simd, from),
            (false, Some(count)) => T::load_prefix(simd, from, count),
            (true, None) => simd.load::<f32>(from.cast()),
            (true, Some(count)) => simd.load_bytes(from.cast(), 2 * count),
        }
    }
}
