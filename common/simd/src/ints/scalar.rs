//! Integers by plain loops over sixteen lanes.

use super::{IntSimd, Ints, operators};
use crate::scalar::{Lanes, Scalar};
use crate::vector::{LANES, Simd, Vector};

#[derive(Clone, Copy)]
pub struct IntLanes([i32; LANES]);

/// Evaluates an expression on each lane of the named values.
macro_rules! lanes {
    ($($name:ident = $value:expr),+ => $body:expr) => {
        IntLanes(std::array::from_fn(|lane| {
            $(let $name = $value.0[lane];)+
            $body
        }))
    };
}

operators!(IntLanes, lanes, |a, b| {
    Add add: a.wrapping_add(b),
    Sub sub: a.wrapping_sub(b),
    Mul mul: a.wrapping_mul(b),
    BitAnd bitand: a & b,
    BitOr bitor: a | b,
    BitXor bitxor: a ^ b,
}, |bits| {
    Shl shl: a << bits,
    Shr shr: (a as u32 >> bits) as i32,
});

impl IntSimd for Scalar {
    type Ints = IntLanes;

    #[inline(always)]
    fn as_ints(self, floats: Lanes) -> IntLanes {
        IntLanes(bytemuck::cast(floats.to_array()))
    }

    #[inline(always)]
    fn as_floats(self, ints: IntLanes) -> Lanes {
        self.vector(bytemuck::cast(ints.0))
    }

    #[inline(always)]
    fn to_floats(self, ints: IntLanes) -> Lanes {
        self.vector(ints.0.map(|lane| lane as f32))
    }

    #[inline(always)]
    fn widen_u8(self, bytes: [u8; LANES]) -> IntLanes {
        IntLanes(bytes.map(i32::from))
    }

    #[inline(always)]
    fn widen_u16(self, words: [u16; LANES]) -> IntLanes {
        IntLanes(words.map(i32::from))
    }

    fn dot(self, sum: IntLanes, codes: IntLanes, signed: IntLanes) -> IntLanes {
        lanes!(sum = sum, a = codes, b = signed => {
            let product = |at: u32| i32::from((a >> at) as i8) * i32::from((b >> at) as i8);
            sum.wrapping_add(product(0) + product(8) + product(16) + product(24))
        })
    }

    fn dot_i16(self, sum: IntLanes, a: IntLanes, b: IntLanes) -> IntLanes {
        lanes!(sum = sum, a = a, b = b => {
            let product = |at: u32| i32::from((a >> at) as i16) * i32::from((b >> at) as i16);
            sum.wrapping_add(product(0)).wrapping_add(product(16))
        })
    }
}

impl Ints for IntLanes {
    #[inline(always)]
    fn shift_right_signed(self, bits: u32) -> Self {
        lanes!(a = self => a >> bits)
    }

    #[inline(always)]
    fn mul_add_i16(self, factor: Self, addend: Self) -> Self {
        lanes!(a = self, b = factor, c = addend => {
            let half = |at: u32| (a >> at).wrapping_mul(b >> at).wrapping_add(c >> at) & 0xffff;
            half(16) << 16 | half(0)
        })
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        self.0.map(|lane| lane as u8)
    }

    fn look_up(self, table: [u8; 16]) -> Self {
        lanes!(a = self => i32::from_le_bytes(a.to_le_bytes().map(|byte| table[usize::from(byte % 16)])))
    }
}
