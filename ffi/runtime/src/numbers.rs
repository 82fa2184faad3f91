//! The sizes of data types, and half-precision conversions.

use opwright_core::f16;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn aclDataTypeSize(data_type: i32) -> usize {
    match data_type {
        // The 8-bit floats.
        34..=37 => 1,
        // `ACL_UINT16`.
        7 => 2,
        // `ACL_UINT32`, `ACL_COMPLEX32`.
        8 | 33 => 4,
        // `ACL_UINT64`, `ACL_DOUBLE`, `ACL_COMPLEX64`.
        10 | 11 | 16 => 8,
        // `ACL_COMPLEX128`.
        17 => 16,
        other => opwright_abi::dtype(other).map_or(0, |dtype| dtype.size()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclFloatToFloat16(value: f32) -> u16 {
    f16::from_f32(value).to_bits()
}

#[unsafe(no_mangle)]
extern "C" fn aclFloat16ToFloat(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}
