use std::f64::consts::{FRAC_2_PI, PI, SQRT_2};

use opwright_core::DType;
use opwright_core::reference::{Array, Clamp, Expected, indices, round_to, unit_roundoff};

use crate::{Activate, Add, Cast, Gate, GateBackward, Multiply, Nonlinearity};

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
    let activate = |gate| activated(activation, gate);
    let clamp = Clamp { limit, up_offset, alpha };
    pairs(gate, up, |gate, up| clamp.product(gate.into(), up.into(), activate).rounded(DType::F32))
}

pub(crate) fn gate_backward(args: &GateBackward<&Array>) -> [Vec<Expected>; 2] {
    let GateBackward { grad, activation, limit, up_offset, alpha, .. } = *args;
    let limit = limit.map_or(f64::INFINITY, |limit| round_to(DType::F32, limit));
    let element = |((&grad, &gate), &up): ((&f64, &f64), &f64)| {
        let held = gate.clamp(f64::NEG_INFINITY, limit);
        let factor = Expected::sum([up.clamp(-limit, limit), up_offset.unwrap_or(0.0)]);
        let of_gate =
            slope(activation, held * alpha.unwrap_or(1.0)).times(grad).stored(DType::F32).times(factor);
        let value = Clamp { alpha, ..Clamp::default() }
            .product(held.into(), 1.0.into(), |gate| activated(activation, gate));
        let of_up = value.stored(DType::F32).times(grad);
        // An infinity may turn into NaN.
        let pairs = [(gate > limit, of_gate), (up.abs() > limit, of_up)];
        let [of_gate, of_up] = pairs.map(|(is_cut, own)| {
            match own.value.is_infinite() || own.slack.is_infinite() || held.is_infinite() {
                _ if is_cut => Expected::exact(0.0),
                true => Expected::ANY,
                false => own.rounded(DType::F32),
            }
        });
        (of_gate, of_up)
    };
    let (grad_gate, grad_up) = grad.data.iter().zip(&args.gate.data).zip(&args.up.data).map(element).unzip();
    [grad_gate, grad_up]
}

/// Only alpha leaves the gate inexact. It goes with SiLU, which is no steeper than 1.1.
fn activated(activation: Nonlinearity, gate: Expected) -> Expected {
    let exact = function(activation, gate.value);
    Expected { slack: exact.slack + 1.1 * gate.slack, ..exact }
}

/// Its derivative. A sigmoid or a distribution function is within 4e-7, and the factors beside it magnify that.
fn slope(activation: Nonlinearity, x: f64) -> Expected {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let within = |value: f64, factors: f64| Expected { value, slack: 8e-7 * (1.0 + factors.abs()) };
    let of_share = |z: f64, rate: f64| within(sigmoid(z) * (1.0 + (1.0 - sigmoid(z)) * rate), rate);
    let root = 2.0 * FRAC_2_PI.sqrt();
    match activation {
        Nonlinearity::Relu => Expected::exact(if x > 0.0 { 1.0 } else { x.clamp(0.0, 1.0) }),
        Nonlinearity::Relu2 => Expected::exact(2.0 * x.clamp(0.0, f64::INFINITY)),
        Nonlinearity::Silu => of_share(x, x),
        Nonlinearity::QuickGelu => of_share(1.702 * x, 1.702 * x),
        Nonlinearity::GeluTanh => {
            of_share(root * (x + 0.044_715 * x.powi(3)), root * (x + 3.0 * 0.044_715 * x.powi(3)))
        }
        Nonlinearity::Gelu => {
            within(libm::erfc(-x / SQRT_2) / 2.0 + x * (-x * x / 2.0).exp() / (2.0 * PI).sqrt(), 0.0)
        }
        Nonlinearity::Sigmoid => within(sigmoid(x) * (1.0 - sigmoid(x)), 0.0),
        Nonlinearity::Tanh => within(1.0 - x.tanh().powi(2), 1.0),
        Nonlinearity::Softplus => function(Nonlinearity::Sigmoid, x),
        Nonlinearity::Exp => function(Nonlinearity::Exp, x),
    }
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
