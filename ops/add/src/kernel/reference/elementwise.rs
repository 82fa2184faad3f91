use std::f64::consts::{FRAC_2_PI, SQRT_2};

use opwright_core::DType;
use opwright_core::reference::{Array, Clamp, Expected, indices, round_to, unit_roundoff};

use crate::{Activate, Add, Cast, Gate, Multiply, Nonlinearity};

/// `combine` of each pair of elements, once the arrays are broadcast against each other.
fn pairs(x: &Array, y: &Array, combine: impl Fn(f64, f64) -> Expected) -> [Vec<Expected>; 1] {
    let (mut shape, other) =
        if x.shape.len() < y.shape.len() { (y.shape.clone(), x) } else { (x.shape.clone(), y) };
    for (extent, &other) in shape.iter_mut().rev().zip(other.shape.iter().rev()) {
        *extent = if *extent == 1 { other } else { *extent };
    }
    [indices(&shape).map(|index| combine(x.at(&index), y.at(&index))).collect()]
}

fn whole(integer: f64) -> i128 {
    i128::from(integer as i64)
}

fn wrap(value: i128, dtype: DType) -> Expected {
    let period = 1i128 << (8 * dtype.size());
    let lowest = if dtype == DType::U8 { 0 } else { -period / 2 };
    Expected::exact(((value - lowest).rem_euclid(period) + lowest) as f64)
}

pub(crate) fn add(&Add { x, y, alpha }: &Add<&Array>) -> [Vec<Expected>; 1] {
    pairs(x, y, |left, right| match x.dtype.is_float() {
        true => Expected::sum([left, alpha * right]),
        false => wrap(whole(left) + whole(alpha) * whole(right), x.dtype),
    })
}

pub(crate) fn multiply(Multiply { x, y }: &Multiply<&Array>) -> [Vec<Expected>; 1] {
    pairs(x, y, |left, right| match x.dtype.is_float() {
        true => Expected::exact(left * right),
        false => wrap(whole(left) * whole(right), x.dtype),
    })
}

pub(crate) fn cast(Cast { x, dtype }: &Cast<&Array>) -> [Vec<Expected>; 1] {
    [x.data.iter().map(|&x| Expected::exact(round_to(*dtype, x))).collect()]
}

pub(crate) fn activate(Activate { x, activation, .. }: &Activate<&Array>) -> [Vec<Expected>; 1] {
    [x.data.iter().map(|&x| function(*activation, x)).collect()]
}

pub(crate) fn gate(
    &Gate { gate, up, activation, limit, up_offset, alpha }: &Gate<&Array>,
) -> [Vec<Expected>; 1] {
    let activate = |gate: Expected| {
        let exact = function(activation, gate.value);
        // Only alpha leaves the gate inexact. It goes with SiLU, which is no steeper than 1.1.
        Expected { slack: exact.slack + 1.1 * gate.slack, ..exact }
    };
    let clamp = Clamp { limit, up_offset, alpha };
    pairs(gate, up, |gate, up| clamp.product(gate.into(), up.into(), activate).rounded(DType::F32))
}

/// Its value, with the error that `opwright_simd::math` states.
pub(super) fn function(function: Nonlinearity, x: f64) -> Expected {
    let tiny = f64::from(f32::MIN_POSITIVE);
    let within_ulps = |value: f64, ulps: f64| Expected {
        value,
        slack: 2.0 * ulps * unit_roundoff(DType::F32) * value.abs() + tiny,
    };
    let sigmoid = |x: f64| within_ulps(1.0 / (1.0 + (-x).exp()), 5.0);
    let times_x = |factor: Expected| match x {
        // That is multiplied by zero.
        f64::NEG_INFINITY => Expected::ANY,
        _ => factor.times(x).rounded(DType::F32),
    };
    let times_distribution = |value: f64| times_x(Expected { value, slack: 4e-7 });
    let positive = x.clamp(0.0, f64::INFINITY);
    match function {
        Nonlinearity::Relu => positive.into(),
        Nonlinearity::Relu2 => within_ulps(positive * positive, 0.5),
        Nonlinearity::Silu => times_x(sigmoid(x)),
        Nonlinearity::Gelu => times_distribution(libm::erfc(-x / SQRT_2) / 2.0),
        Nonlinearity::GeluTanh => {
            times_distribution(sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).value)
        }
        Nonlinearity::QuickGelu => times_distribution(sigmoid(1.702 * x).value),
        Nonlinearity::Sigmoid => sigmoid(x),
        Nonlinearity::Tanh => within_ulps(x.tanh(), 8.0),
        Nonlinearity::Softplus => within_ulps(positive + (-x.abs()).exp().ln_1p(), 6.0),
        Nonlinearity::Exp if round_to(DType::F32, x.exp()).is_infinite() => f64::INFINITY.into(),
        Nonlinearity::Exp => within_ulps(x.exp(), 4.0),
    }
}
