//! A reference sees one rank's tensors, so these are for a group of one.

pub(crate) mod all_to_all;
pub(crate) mod experts;
pub(crate) mod products;

use mc2::Group;
use opwright_core::DType::{F16, F32, I32};
use opwright_core::reference::{Array, Expected};
use opwright_core::{Draw, Handle};

use super::{Case, Results, case};
use crate::host::mc2::barrier::BarrierValues;

/// These operators take no f32.
fn alone(draw: &mut Draw) -> Handle {
    draw.dtype = if draw.dtype == F32 { F16 } else { draw.dtype };
    (&Group::alone().expect("a group of one needs only memory")).into()
}

/// The RMS norm of a row that is first rounded to gamma's dtype, and its factor.
fn normalise(row: &[Expected], gamma: &Array, eps: f64) -> (Vec<Expected>, Expected) {
    let rounded = || row.iter().map(|x| x.rounded(gamma.dtype));
    let squares = Expected::sum(rounded().map(|x| x.times(x)));
    let factor = |squares: f64| (squares.clamp(0.0, f64::INFINITY) / row.len() as f64 + eps).powf(-0.5);
    let value = factor(squares.value);
    let factor = Expected::sum([Expected { value, slack: factor(squares.value - squares.slack) - value }]);
    (rounded().zip(&gamma.data).map(|(x, &gamma)| x.times(factor).times(gamma)).collect(), factor)
}

/// It writes nothing.
pub(crate) fn barrier(_: &BarrierValues, _: &mut Results) {}

pub(crate) fn barrier_samples(draw: &mut Draw) -> Vec<Case> {
    let group = alone(draw);
    let tensors = [draw.floats(&[3, 4]), draw.integers(I32, &[1], 0..9)];
    tensors.map(|x| case!(x: x, group: group.clone(), size: 1)).into()
}
