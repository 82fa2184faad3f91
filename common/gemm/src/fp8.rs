//! FP8 E4M3: a sign, four bits of exponent with a bias of 7, and three of mantissa. It has no infinities.

/// The greatest magnitude.
pub(crate) const MAX: f32 = 448.0;
/// The least that is normal.
const MIN_NORMAL: f32 = 1.0 / 64.0;
/// What an exponent gains in `f32`, above three bits of mantissa.
const REBIAS: u32 = (127 - 7) << 3;
/// The bits of mantissa that `f32` has more.
const DROPPED: u32 = 20;

#[inline(always)]
pub(crate) fn is_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

/// The number that a code stands for, if it is not NaN.
pub(crate) fn decode(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        subnormal @ ..8 => f32::from(subnormal) * (MIN_NORMAL / 8.0),
        normal => f32::from_bits((u32::from(normal) + REBIAS) << DROPPED),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest code to a `value` within [`MAX`], ties to even.
#[inline(always)]
pub(crate) fn encode(value: f32) -> u8 {
    /// Its last bit is worth that of a subnormal code, so adding it rounds to one.
    const ROUNDER: f32 = MIN_NORMAL * (1 << DROPPED) as f32;
    let magnitude = value.abs();
    let bits = magnitude.to_bits();
    let rounded = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    let code =
        if magnitude < MIN_NORMAL { (magnitude + ROUNDER).to_bits() } else { rounded.wrapping_sub(REBIAS) };
    (code & 0x7f | value.to_bits() >> 24 & 0x80) as u8
}
