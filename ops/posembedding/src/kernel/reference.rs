//! The formula in plain `f64`.

use opwright_core::reference::{Array, Expected, indices};

use crate::host::angles::Angles;
use crate::{Rope, RopeBackward, RopeInPlace};

pub(crate) fn rope(args: &Rope<&Array>) -> [Vec<Expected>; 1] {
    [rotate(args.x, args.angles(), false)]
}

pub(crate) fn rope_backward(args: &RopeBackward<&Array>) -> [Vec<Expected>; 1] {
    [rotate(args.grad, args.angles(), true)]
}

pub(crate) fn rope_in_place(args: &RopeInPlace<&Array>) -> [Vec<Expected>; 2] {
    [args.q, args.k].map(|x| rotate(x, args.angles(), false))
}

fn rotate(
    x: &Array,
    Angles { cos, sin, positions, interleaved }: Angles<&Array>,
    back: bool,
) -> Vec<Expected> {
    let (last, half) = (x.shape.len() - 1, cos.width() / 2);
    let entry = |table: &Array, index: &[usize]| match positions {
        Some(positions) => table.row(positions.at(&index[..positions.shape.len()]) as usize)[index[last]],
        None => table.at(index),
    };
    let element = |index: Vec<usize>| {
        let feature = index[last];
        if feature >= cos.width() {
            return Expected::exact(x.at(&index));
        }
        let (leads, distance) =
            if interleaved { (feature.is_multiple_of(2), 1) } else { (feature < half, half) };
        let mut partner = index.clone();
        partner[last] = if leads { feature + distance } else { feature - distance };
        let rotated = if leads { -x.at(&partner) } else { x.at(&partner) };
        let sin = if back { -entry(sin, &partner) } else { entry(sin, &index) };
        Expected::sum([x.at(&index) * entry(cos, &index), rotated * sin])
    };
    indices(&x.shape).map(element).collect()
}
