//! Element types and devices.

use std::fmt;
use std::str::FromStr;

use opwright_simd::{bf16, f16};

use crate::error::{Error, ErrorKind, alternatives};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the Rust type of the same name")]
pub enum DType {
    F32,
    F16,
    Bf16,
    I8,
    U8,
    I16,
    I32,
    I64,
    /// One byte, true unless it is zero.
    Bool,
}

impl DType {
    /// The floating types.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::Bf16];
    /// Every type.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::Bf16, Self::I8, Self::U8, Self::I16, Self::I32, Self::I64, Self::Bool];

    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is one of [`DType::FLOATS`].
    pub fn is_float(self) -> bool {
        Self::FLOATS.contains(&self)
    }

    /// The short name, such as `bf16`.
    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    /// The name in PyTorch and NumPy, such as `bfloat16`.
    pub fn long_name(self) -> &'static str {
        self.names()[1]
    }

    /// The short name, the long one, and then what else it is commonly called.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::F32 => &["f32", "float32", "fp32", "float", "single"],
            Self::F16 => &["f16", "float16", "fp16", "half"],
            Self::Bf16 => &["bf16", "bfloat16"],
            Self::I8 => &["i8", "int8", "s8"],
            Self::U8 => &["u8", "uint8"],
            Self::I16 => &["i16", "int16", "s16", "short"],
            Self::I32 => &["i32", "int32", "s32", "int"],
            Self::I64 => &["i64", "int64", "s64", "long"],
            Self::Bool => &["bool", "bool", "boolean", "bool_"],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Takes the usual spellings in any letter case, such as `f16`, `float16`, `fp16`, `half` and
    /// `torch.float16`. As in torch and C, `float` and `int` have 32 bits.
    fn from_str(text: &str) -> Result<Self, Error> {
        const PREFIXES: [&str; 7] = ["torch.", "numpy.", "np.", "jnp.", "tf.", "acl_", "dt_"];
        let typed = text.trim().to_ascii_lowercase();
        let name = PREFIXES.iter().find_map(|prefix| typed.strip_prefix(prefix)).unwrap_or(&typed);
        let found = Self::ALL.iter().copied().find(|dtype| dtype.names().contains(&name));
        found
            .ok_or_else(|| Error::new(ErrorKind::Type, "dtype", alternatives(Self::ALL), format!("{text:?}")))
    }
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Its run-time name.
    const DTYPE: DType;
    /// Converts exactly, but for an `i64` beyond 2^53.
    fn to_f64(self) -> f64;
    /// Rounds to the nearest value of a floating type, ties to even. Truncates and saturates to an integer type.
    fn from_f64(value: f64) -> Self;
}

/// Truncates, and sets the last bit if that lost anything, so that rounding the result to 16 bits is rounding `value`.
/// The `half` crate's own conversions from `f64` see false ties, and not the same ones on every processor.
#[inline]
fn rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}

macro_rules! elements {
    ($($type:ty => $dtype:ident, |$x:ident| $to:expr, $from:expr;)+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            #[inline]
            fn to_f64(self) -> f64 {
                let $x = self;
                $to
            }
            #[inline]
            fn from_f64($x: f64) -> Self {
                $from
            }
        }
    )+};
}
elements! {
    f32 => F32, |x| x.into(), x as f32;
    f16 => F16, |x| x.into(), f16::from_f32(rounded_to_odd(x));
    bf16 => Bf16, |x| x.into(), bf16::from_f32(rounded_to_odd(x));
    i8 => I8, |x| x.into(), x as i8;
    u8 => U8, |x| x.into(), x as u8;
    i16 => I16, |x| x.into(), x as i16;
    i32 => I32, |x| x.into(), x as i32;
    i64 => I64, |x| x as f64, x as i64;
}

/// Evaluates an expression with `T` standing for a floating [`DType`]. Any other dtype takes the
/// arm after the expression; without one it panics, so `host` must have ruled it out.
#[macro_export]
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_float!($dtype, $T => $body, other => unreachable!("{other} is not a floating type"))
    };
    ($dtype:expr, $T:ident => $body:expr, $other:pat => $otherwise:expr) => {
        match $dtype {
            $crate::DType::F32 => { type $T = f32; $body }
            $crate::DType::F16 => { type $T = $crate::f16; $body }
            $crate::DType::Bf16 => { type $T = $crate::bf16; $body }
            $other => $otherwise,
        }
    };
}

/// Evaluates an expression with `T` standing for an integer [`DType`], or `u8` for a boolean.
#[macro_export]
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::I8 => {
                type $T = i8;
                $body
            }
            $crate::DType::U8 | $crate::DType::Bool => {
                type $T = u8;
                $body
            }
            $crate::DType::I16 => {
                type $T = i16;
                $body
            }
            $crate::DType::I32 => {
                type $T = i32;
                $body
            }
            $crate::DType::I64 => {
                type $T = i64;
                $body
            }
            other => unreachable!("{other} is not an integer type"),
        }
    };
}

/// Evaluates an expression with `T` standing for the [`Element`] that stores any [`DType`].
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_float!($dtype, $T => $body, other => $crate::with_integer!(other, $T => $body))
    };
}

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(u16),
    /// The Ascend device with this ordinal.
    Ascend(u16),
    /// Nowhere yet: it is a [`Slot`](crate::Slot) of a program that is being recorded.
    Program,
}

impl FromStr for Device {
    type Err = Error;

    /// Takes what it is displayed as, in any letter case. Without a number it is the first of its kind.
    fn from_str(text: &str) -> Result<Self, Error> {
        let typed = text.to_ascii_lowercase();
        let (kind, ordinal) = typed.split_once(':').unwrap_or((&typed, "0"));
        match (kind.trim(), ordinal.trim().parse()) {
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("ascend" | "npu", Ok(ordinal)) => Ok(Self::Ascend(ordinal)),
            _ => Err(Error::new(
                ErrorKind::Value,
                "device",
                "cpu, cuda[:N] or ascend[:N]",
                format!("{text:?}"),
            )),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Ascend(ordinal) => write!(f, "ascend:{ordinal}"),
            Self::Program => write!(f, "a program that is being recorded"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every tie between two neighbours of a 16-bit type, and the `f64` on each side of it.
    fn rounds_to_nearest<T: Element>(infinity: u16) {
        let value = |bits: u16| bytemuck::cast::<u16, T>(bits).to_f64();
        let rounded = |value: f64| bytemuck::cast::<T, u16>(T::from_f64(value));
        for below in 0..infinity {
            let above = below + 1;
            let step =
                if above == infinity { value(below) - value(below - 1) } else { value(above) - value(below) };
            let tie = value(below) + step / 2.0;
            let even = above & !1;
            for (given, bits) in
                [(value(below), below), (tie.next_down(), below), (tie, even), (tie.next_up(), above)]
            {
                assert_eq!([rounded(given), rounded(-given)], [bits, bits | 0x8000], "{given:e}");
            }
        }
        assert_eq!([f64::MIN_POSITIVE, f64::MAX, f64::INFINITY].map(rounded), [0, infinity, infinity]);
        assert!(T::from_f64(f64::NAN).to_f64().is_nan());
    }

    #[test]
    fn an_f64_is_rounded_once() {
        rounds_to_nearest::<f16>(f16::INFINITY.to_bits());
        rounds_to_nearest::<bf16>(bf16::INFINITY.to_bits());
    }

    #[test]
    fn tensors_and_references_round_so_too() {
        for (dtype, tie, above) in [(DType::F16, 2049f64, 2050.0), (DType::Bf16, 257.0, 258.0)] {
            let tensor = crate::Tensor::from_fn(dtype, &[1], |_| tie.next_up()).unwrap();
            assert_eq!(tensor.view().to_f64(), [above]);
            assert_eq!(crate::reference::round_to(dtype, tie.next_up()), above);
        }
    }
}
