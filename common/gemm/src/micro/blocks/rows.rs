//! Rounding activations to bytes, with the sums that a weight's biases and offsets multiply.

use opwright_simd::{ByteProduct, IntSimd, Ints, LANES, Vector, math};

use crate::blocks::scales::minimum_position;
use crate::blocks::{BLOCK, BLOCKS, SUPERBLOCK, Scaling, Scheme};

/// One superblock of one row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct QuantisedRow {
    /// From -127 to 127, a word for each step.
    pub(super) codes: [i32; SUPERBLOCK / 4],
    /// For each block. With two levels they are all the same.
    pub(super) scales: [f32; BLOCKS],
    /// What each group's sum starts from, which cancels the bias in the weight's bytes. Where products are summed
    /// in pairs, each half has its own.
    pub(super) starts: [i32; SUPERBLOCK / 16],
    /// What the minima multiply: the sum of each block's values as a float, or that of each group's codes in 16 bits.
    pub(super) sums: [i32; BLOCKS],
}

// SAFETY: it is 32-bit numbers alone, with no padding.
unsafe impl bytemuck::Zeroable for QuantisedRow {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for QuantisedRow {}

/// Whether kernels take the levels of `scheme` as signed bytes, with no bias.
pub(super) const fn takes_signed<S: IntSimd>(scheme: &Scheme) -> bool {
    scheme.is_wide() && !matches!(S::PRODUCT, ByteProduct::UnsignedDot)
}

/// Rounds rows for one scheme.
#[derive(Clone, Copy)]
pub(crate) struct Quantiser<S> {
    simd: S,
    scheme: &'static Scheme,
    bias: i32,
}

impl<S: IntSimd> Quantiser<S> {
    #[inline(always)]
    pub(crate) fn new(simd: S, scheme: &'static Scheme) -> Self {
        Self { simd, scheme, bias: if takes_signed::<S>(scheme) { 0 } else { scheme.bias() } }
    }

    /// A block or a superblock that is not finite gets a scale of NaN.
    #[inline(always)]
    pub(crate) fn quantise(&self, values: &[S::Vector; LANES]) -> QuantisedRow {
        let Self { simd, scheme, bias } = *self;
        let zero = simd.zero();
        // With a lane for each sixteen values, maxima and sums need no reduction across lanes.
        let mut columns = *values;
        Vector::transpose(&mut columns);
        let (mut greatest, mut probe) = (zero, zero);
        for &value in &columns {
            greatest = simd.as_floats(simd.as_ints(value) & simd.splat_int(i32::MAX)).max(greatest);
            probe = value.mul_add(zero, probe);
        }
        let (greatest, probe) = match scheme.scaling {
            Scaling::Floats => (greatest.max(greatest.swap_neighbours()), probe + probe.swap_neighbours()),
            Scaling::TwoLevel => (simd.splat(greatest.reduce_max()), simd.splat(probe.reduce_sum())),
        };
        let scale = (greatest / simd.splat(127.0)).max(simd.splat(f32::MIN_POSITIVE)) + probe;
        let inverse = simd.splat(1.0) / scale;

        let mut codes = [[0; LANES]; LANES];
        for ((codes, &value), inverse) in codes.iter_mut().zip(values).zip(inverse.to_array()) {
            *codes = math::round_to_ints(simd, value * simd.splat(inverse)).low_bytes();
        }

        // The sums of the codes that meet the low half of a word, and of those that meet the high half.
        let mut halves = [simd.splat_int(0); 2];
        for (k, &value) in columns.iter().enumerate() {
            halves[k / 2 % 2] = halves[k / 2 % 2] + math::round_to_ints(simd, value * inverse);
        }
        if scheme.group == BLOCK {
            for half in &mut halves {
                *half = *half + simd.as_ints(simd.as_floats(*half).swap_neighbours());
            }
        }
        let [low, high] = halves;
        let (sums, minus_bias) = (low + high, simd.splat_int(-bias));
        let starts = match S::PRODUCT {
            ByteProduct::Pairs => (high * minus_bias) << 16 | (low * minus_bias) & simd.splat_int(0xffff),
            _ => sums * minus_bias,
        };

        let starts = self.of_groups(starts);
        let sums = match scheme.scaling {
            Scaling::Floats => even_lanes(simd.to_floats(sums) * scale),
            Scaling::TwoLevel => {
                let mut words = [0; LANES];
                for (group, sum) in self.of_groups(sums).into_iter().enumerate() {
                    words[minimum_position(group)] = sum as i16;
                }
                bytemuck::cast(words)
            }
        };
        QuantisedRow { codes: bytemuck::cast(codes), scales: bytemuck::cast(even_lanes(scale)), starts, sums }
    }

    /// From a lane for each sixteen values to one for each group.
    #[inline(always)]
    fn of_groups(&self, lanes: S::Ints) -> [i32; LANES] {
        let lanes = self.simd.as_floats(lanes);
        match self.scheme.group {
            BLOCK => bytemuck::cast([even_lanes(lanes), [0; BLOCKS]]),
            _ => bytemuck::cast(lanes.to_array()),
        }
    }
}

#[inline(always)]
fn even_lanes(vector: impl Vector) -> [i32; BLOCKS] {
    let pairs: [u64; BLOCKS] = bytemuck::cast(vector.to_array());
    let mut even = [0; BLOCKS];
    for (even, pair) in even.iter_mut().zip(pairs) {
        *even = pair as i32;
    }
    even
}
