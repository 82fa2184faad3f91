//! `w4a8`, and `w8a8` in groups: `scale * (code - zero_point)`, with signed codes.

use std::marker::PhantomData;

use opwright_core::{DType, bf16, f16};
use opwright_simd::Float;

use super::prelude::*;
use crate::blocks::{BLOCK, Blocks, Definition};

/// An entry is a scale of the type `T`, and perhaps a zero point of that type.
struct Grouped<const BITS: usize, T, const ZERO_POINT: bool>(PhantomData<T>);

impl<const BITS: usize, T: Float, const ZERO_POINT: bool> Format for Grouped<BITS, T, ZERO_POINT> {
    const SCHEME: Scheme = Scheme::new(BITS, Levels::Less(1 << (BITS - 1))).with(match ZERO_POINT {
        true => Offsets::ZeroPoint,
        false => Offsets::None,
    });
    const VALUES: usize = BLOCK;
    const ENTRY_BYTES: usize = size_of::<T>() << ZERO_POINT as usize;

    #[inline(always)]
    fn load_scales<S: IntSimd>(_: S, entry: Header<S>, mut to: ScalesMut<S>) {
        to.scale(0, entry.float::<T>(0));
        if ZERO_POINT {
            to.offset(0, entry.float::<T>(size_of::<T>()));
        }
    }
}

/// By the bits of a code, by [`SCALE_TYPES`], and without zero points or with them.
pub(super) static DEFINITIONS: [[[Definition; 2]; 3]; 2] = [of_width::<4>("w4a8"), of_width::<8>("w8a8")];
const SCALE_TYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

const fn of_width<const BITS: usize>(name: &'static str) -> [[Definition; 2]; 3] {
    const fn of_type<const BITS: usize, T: Float>(name: &'static str) -> [Definition; 2] {
        [Definition::of::<Grouped<BITS, T, false>>(name), Definition::of::<Grouped<BITS, T, true>>(name)]
    }
    [of_type::<BITS, bf16>(name), of_type::<BITS, f16>(name), of_type::<BITS, f32>(name)]
}

impl Blocks {
    /// The format of codes of 4 or 8 `bits`, with a scale of a floating `dtype` for each `span` of 32 to 256 values.
    pub(crate) fn grouped(bits: usize, dtype: DType, zero_points: bool, span: usize) -> Self {
        let of_type = SCALE_TYPES.iter().position(|&known| known == dtype).expect("scales are floating");
        Self { definition: &DEFINITIONS[bits / 8][of_type][usize::from(zero_points)], span, permuted: false }
    }
}
