//! The formula in plain `f64`.

use opwright_core::reference::{Array, Expected, indices};

use crate::Rope;

pub(crate) fn rope(Rope { x, cos, sin, interleaved }: &Rope<&Array>) -> [Vec<Expected>; 1] {
    let (last, half) = (x.shape.len() - 1, cos.width() / 2);
    let element = |index: Vec<usize>| {
        let feature = index[last];
        if feature >= cos.width() {
            return Expected::exact(x.at(&index));
        }
        let (leads, distance) =
            if *interleaved { (feature.is_multiple_of(2), 1) } else { (feature < half, half) };
        let mut partner = index.clone();
        partner[last] = if leads { feature + distance } else { feature - distance };
        let rotated = if leads { -x.at(&partner) } else { x.at(&partner) };
        Expected::sum([x.at(&index) * cos.at(&index), rotated * sin.at(&index)])
    };
    [indices(&x.shape).map(element).collect()]
}
