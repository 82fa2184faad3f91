//! What each elementwise operator computes.

use std::f32::consts::E;

use opwright_core::{Arena, Context, Element, Result, View, ViewMut, with_float, with_integer};
use opwright_simd::math::{self, Clamp};
use opwright_simd::{Simd, Span, SpanMut, Vector};

use super::map::{Map, Operation};
use crate::tiling::elementwise::ElementwiseTiling;
use crate::{Activate, Add, Cast, Gate, Multiply, Nonlinearity};

pub(crate) fn add(
    args: &Add<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let map = Map::new([args.x, args.y], &mut outputs[0], tiling, context)?;
    with_float!(args.x.dtype(), T => map.floats::<T, T>(Sum { alpha: args.alpha as f32 }), integer => with_integer!(integer, T => {
        let alpha = args.alpha as i64 as T;
        integers(map, move |x: T, y: T| x.wrapping_add(y.wrapping_mul(alpha)))
    }));
    Ok(())
}

pub(crate) fn multiply(
    args: &Multiply<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let map = Map::new([args.x, args.y], &mut outputs[0], tiling, context)?;
    with_float!(args.x.dtype(), T => map.floats::<T, T>(Product), integer => {
        with_integer!(integer, T => integers(map, T::wrapping_mul))
    });
    Ok(())
}

pub(crate) fn cast(
    args: &Cast<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let map = Map::new([args.x], &mut outputs[0], tiling, context)?;
    with_float!(args.x.dtype(), T => match args.dtype == args.x.dtype() {
        true => map.elements::<T>(copy),
        false => with_float!(args.dtype, U => map.floats::<T, U>(Identity)),
    });
    Ok(())
}

pub(crate) fn activate(
    args: &Activate<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let dtype = outputs[0].dtype();
    let map = Map::new([args.x], &mut outputs[0], tiling, context)?;
    with_float!(args.x.dtype(), T => with_float!(dtype, U => map.floats::<T, U>(args.activation)));
    Ok(())
}

pub(crate) fn gate(
    args: &Gate<View>,
    outputs: &mut [ViewMut],
    tiling: &ElementwiseTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let gating =
        Gating { activation: args.activation, clamp: Clamp::new(args.limit, args.up_offset, args.alpha) };
    let map = Map::new([args.gate, args.up], &mut outputs[0], tiling, context)?;
    with_float!(args.gate.dtype(), T => map.floats::<T, T>(gating));
    Ok(())
}

fn integers<T: Element>(map: Map<2>, combine: impl Fn(T, T) -> T + Sync) {
    map.elements::<T>(
        #[inline(always)]
        |[x, y], out| {
            let (len, first_x, first_y) = (out.len(), x.get(0), y.get(0));
            match (x.len() == len, y.len() == len) {
                (true, true) => (0..len).for_each(|i| out.set(i, combine(x.get(i), y.get(i)))),
                (true, false) => (0..len).for_each(|i| out.set(i, combine(x.get(i), first_y))),
                (false, true) => (0..len).for_each(|i| out.set(i, combine(first_x, y.get(i)))),
                (false, false) => (0..len).for_each(|i| out.set(i, combine(first_x, first_y))),
            }
        },
    );
}

fn copy<T: Element>([x]: [Span<T>; 1], out: SpanMut<T>) {
    if x.len() == out.len() {
        out.copy_from(x);
    } else {
        (0..out.len()).for_each(|i| out.set(i, x.get(0)));
    }
}

#[derive(Clone, Copy)]
struct Sum {
    alpha: f32,
}

impl Operation<2> for Sum {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [x, y]: [S::Vector; 2]) -> S::Vector {
        y.mul_add(simd.splat(self.alpha), x)
    }
}

#[derive(Clone, Copy)]
struct Product;

impl Operation<2> for Product {
    #[inline(always)]
    fn apply<S: Simd>(self, _: S, [x, y]: [S::Vector; 2]) -> S::Vector {
        x * y
    }
}

#[derive(Clone, Copy)]
struct Identity;

impl Operation<1> for Identity {
    #[inline(always)]
    fn apply<S: Simd>(self, _: S, [x]: [S::Vector; 1]) -> S::Vector {
        x
    }
}

impl Operation<1> for Nonlinearity {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [x]: [S::Vector; 1]) -> S::Vector {
        match self {
            Self::Relu => math::relu(simd, x),
            Self::Silu => math::silu(simd, x),
            Self::Gelu => math::gelu(simd, x),
            Self::GeluTanh => math::gelu_tanh(simd, x),
            Self::QuickGelu => math::quick_gelu(simd, x),
            Self::Relu2 => math::relu2(simd, x),
            Self::Sigmoid => math::sigmoid(simd, x),
            Self::Tanh => math::tanh(simd, x),
            Self::Softplus => math::softplus(simd, x),
            Self::Exp => {
                // `math::exp` overflows a little before f32 does.
                let is_large = simd.splat(88.0).less(x);
                let power = math::exp(simd, Vector::select(is_large, x - simd.splat(1.0), x));
                Vector::select(is_large, power * simd.splat(E), power)
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Gating {
    activation: Nonlinearity,
    clamp: Clamp,
}

impl Operation<2> for Gating {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, [gate, up]: [S::Vector; 2]) -> S::Vector {
        self.activation.apply(simd, [self.clamp.gate(simd, gate)]) * self.clamp.up(simd, up)
    }
}
