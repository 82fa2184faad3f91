//! One query row's mask, and the bits of dropout.

use std::ops::Range;

use opwright_core::{DType, View, with_float};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector};

use super::paged::Picks;
use super::position_bias::PositionBias;

/// All that is added to one query row's scores: -inf where a key is hidden.
#[derive(Clone, Copy)]
pub(super) struct MaskRow<'a> {
    pub(super) stored: Option<StoredMask<'a>>,
    pub(super) bias: Option<PositionBias<'a>>,
    /// No call has both these and a stored mask.
    pub(super) picks: Option<&'a Picks<'a>>,
}

impl<'a> MaskRow<'a> {
    /// The stored part, if it has no other.
    #[inline(always)]
    pub(super) fn if_only_stored(&self) -> Option<&StoredMask<'a>> {
        self.stored.as_ref().filter(|_| self.bias.is_none())
    }

    /// Writes it for some keys. `to` must be a vector longer, and what follows those keys in it is arbitrary.
    #[inline(always)]
    pub(super) fn write<S: Simd>(&self, simd: S, keys: Range<usize>, to: &mut [f32]) {
        if self.picks.is_some() {
            return self.write_each(keys, to);
        }
        let to = SpanMut::from(&mut to[..keys.len() + LANES]);
        if let Some(bias) = &self.bias {
            bias.write(simd, keys.clone(), to);
        }
        let Some(stored) = self.stored else { return };
        for at in (0..keys.len()).step_by(LANES) {
            let mut added = stored.load(simd, keys.start + at);
            if self.bias.is_some() {
                added = Vector::select(
                    added.equal(simd.splat(f32::NEG_INFINITY)),
                    added,
                    added + to.load(simd, at),
                );
            }
            to.store(simd, at, added);
        }
    }

    #[inline(never)]
    fn write_each(&self, keys: Range<usize>, to: &mut [f32]) {
        to.iter_mut().zip(keys).for_each(|(to, key)| *to = self.get(key));
    }

    /// For one key.
    #[inline]
    pub(super) fn get(&self, key: usize) -> f32 {
        let stored = self.stored.map_or(0.0, |stored| stored.get(key));
        match self.picks.map_or(Some(key), |picks| picks.visible_position(key)) {
            Some(position) if stored != f32::NEG_INFINITY => {
                stored + self.bias.as_ref().map_or(0.0, |bias| bias.get(position))
            }
            _ => f32::NEG_INFINITY,
        }
    }
}

/// The part of it that tensors hold key by key.
#[derive(Clone, Copy)]
pub(super) struct StoredMask<'a> {
    /// Floats to add, or flags that are true where a key is visible.
    dtype: DType,
    bytes: Span<'a, u8>,
    /// Whether one element stands for every key.
    repeats: bool,
    /// Multiplies the floats.
    factor: f32,
    /// More flags, which hide a key unless they are zero.
    hidden: Option<Span<'a, i8>>,
}

impl<'a> StoredMask<'a> {
    pub(super) fn new(mask: &View<'a>, row: usize) -> Self {
        let bytes = with_float!(mask.dtype(), T => mask.row::<T>(row).cast(), _ => mask.row(row));
        Self { dtype: mask.dtype(), bytes, repeats: mask.width() == 1, factor: 1.0, hidden: None }
    }

    /// A row of floats with their factor, and a row of flags that hide, both from the element `first` on.
    pub(super) fn combined(
        added: Option<(&View<'a>, usize, f32)>,
        hidden: Option<(&View<'a>, usize)>,
        first: usize,
    ) -> Self {
        let rest = |mask: &View<'a>, row| {
            let bytes = Self::new(mask, row).bytes;
            bytes.slice(first * mask.dtype().size()..bytes.len())
        };
        let hidden = hidden.map(|(mask, row)| rest(mask, row).cast());
        match added {
            Some((mask, row, factor)) => {
                Self { dtype: mask.dtype(), bytes: rest(mask, row), repeats: false, factor, hidden }
            }
            None => {
                Self { dtype: DType::F32, bytes: Span::from(&[0; 4][..]), repeats: true, factor: 1.0, hidden }
            }
        }
    }

    /// What is added to the scores of the keys from `key` on: -inf where one is hidden.
    #[inline(always)]
    pub(super) fn load<S: Simd>(self, simd: S, key: usize) -> S::Vector {
        let nothing = simd.splat(f32::NEG_INFINITY);
        let added = match self.repeats {
            true => simd.splat(self.added(0)),
            false => {
                with_float!(self.dtype, T => self.bytes.cast::<T>().load(simd, key) * simd.splat(self.factor), _ => {
                    Vector::select(self.bytes.cast::<i8>().load(simd, key).equal(simd.zero()), nothing, simd.zero())
                })
            }
        };
        match self.hidden {
            Some(hidden) => Vector::select(hidden.load(simd, key).equal(simd.zero()), added, nothing),
            None => added,
        }
    }

    /// One lane of [`StoredMask::load`].
    #[inline]
    fn get(self, key: usize) -> f32 {
        match self.hidden {
            Some(hidden) if hidden.get(key) != 0 => f32::NEG_INFINITY,
            _ => self.added(if self.repeats { 0 } else { key }),
        }
    }

    #[inline]
    fn added(self, index: usize) -> f32 {
        with_float!(self.dtype, T => self.bytes.cast::<T>().get(index).widen() * self.factor, _ => {
            if self.bytes.get(index) == 0 { f32::NEG_INFINITY } else { 0.0 }
        })
    }
}

/// Calls `visit` with each of some bits that is zero, counted from the first of them. A byte starts at its lowest.
#[inline]
pub(super) fn for_each_zero(bytes: Span<u8>, bits: Range<usize>, mut visit: impl FnMut(usize)) {
    for byte in bits.start / 8..bits.end.div_ceil(8) {
        let mut zeros = !bytes.get(byte);
        while zeros != 0 {
            let bit = 8 * byte + zeros.trailing_zeros() as usize;
            if bits.contains(&bit) {
                visit(bit - bits.start);
            }
            zeros &= zeros - 1;
        }
    }
}

/// Zeroes one of the numbers, each of `size` bytes, that are kept in `words`.
#[inline]
pub(super) fn clear(words: &mut [f32], index: usize, size: usize) {
    if size == size_of::<f32>() {
        words[index] = 0.0;
    } else {
        bytemuck::cast_slice_mut::<f32, u16>(words)[index] = 0;
    }
}
