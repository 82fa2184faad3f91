//! The error bounds that `math` documents, on every instruction set of this processor.

use opwright_simd::{LANES, Simd, Token, Vector, dispatch, math};

/// The worst `error(got, x)` over every 997th float in `range`.
macro_rules! worst {
    ($function:path, $range:expr, $error:expr) => {{
        let inputs: Vec<f32> =
            (0..=u32::MAX).step_by(997).map(f32::from_bits).filter(|x| $range.contains(x)).collect();
        let mut worst = 0.0f64;
        for token in Token::available() {
            for &lanes in inputs.as_chunks::<LANES>().0 {
                let got = dispatch!(token, |simd| $function(simd, simd.vector(lanes)).to_array());
                for (got, x) in got.into_iter().zip(lanes) {
                    let error: f64 = $error(f64::from(got), f64::from(x));
                    assert!(!error.is_nan(), "{} gives {got} at {x}", token.isa());
                    worst = worst.max(error);
                }
            }
        }
        worst
    }};
}

fn ulps(exact: fn(f64) -> f64) -> impl Fn(f64, f64) -> f64 {
    move |got, x| {
        let nearest = exact(x).abs() as f32;
        (got - exact(x)).abs() / f64::from(nearest.next_up() - nearest)
    }
}

#[test]
fn exponentials_meet_their_bounds() {
    let (base_two, base_e) = (
        worst!(math::exp2_nonpositive, -126.0..=0.0, ulps(f64::exp2)),
        worst!(math::exp, -87.0..=88.0, ulps(f64::exp)),
    );
    assert!(base_two <= 3.0 && base_e <= 3.0, "{base_two} and {base_e} ULP");
}

#[test]
fn sigmoid_and_tanh_meet_their_bounds() {
    let sigmoid = worst!(math::sigmoid, -87.0..=f32::INFINITY, ulps(|x| 1.0 / (1.0 + (-x).exp())));
    let tanh = worst!(math::tanh, f32::NEG_INFINITY..=f32::INFINITY, ulps(f64::tanh));
    assert!(sigmoid <= 5.0 && tanh <= 8.0, "{sigmoid} and {tanh} ULP");
}

#[test]
fn softplus_meets_its_bound() {
    let exact = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
    let softplus = worst!(math::softplus, -86.0..f32::MAX, ulps(exact));
    assert!(softplus <= 6.0, "{softplus} ULP");
}

#[test]
fn normal_distributions_meet_their_bounds() {
    let all = f32::NEG_INFINITY..=f32::INFINITY;
    let erf =
        worst!(math::normal_cdf, all, |got: f64, x: f64| (got - libm::erfc(-x / 2f64.sqrt()) / 2.0).abs());
    let tanh = worst!(math::normal_cdf_tanh, all, |got: f64, x: f64| {
        let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3));
        (got - (1.0 + inner.tanh()) / 2.0).abs()
    });
    assert!(erf <= 4e-7 && tanh <= 4e-7, "{erf} and {tanh}");
}

#[test]
fn limits_are_exact_and_nan_stays_nan() {
    for token in Token::available() {
        let exp = |x| dispatch!(token, |simd| math::exp(simd, simd.splat(x)).to_array()[0]);
        let exp2 = |x| dispatch!(token, |simd| math::exp2_nonpositive(simd, simd.splat(x)).to_array()[0]);
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), exp(89.0)], [0.0, 1.0, f32::INFINITY]);
        assert_eq!([exp2(f32::NEG_INFINITY), exp2(-127.0), exp2(0.0)], [0.0, 0.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && exp2(f32::NAN).is_nan());
    }
}
