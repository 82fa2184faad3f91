//! The tables of cosines and sines, on the host processor.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use opwright_core::{Arena, Context, Result, View, ViewMut, with_float};
use opwright_simd::{Float, LANES, Simd, SpanMut, Vector, dispatch};

use crate::RopeTables;
use crate::tiling::tables::TablesTiling;

/// Up to this many radians, one product in f64 finds an angle's place in its quadrant to within 2^-28.
const MAX_REDUCED: f64 = (1 << 24) as f64;

pub(crate) fn rope_tables(
    args: &RopeTables<View>,
    outputs: &mut [ViewMut],
    tiling: &TablesTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let [cos, sin] = outputs else { unreachable!("there are two outputs") };
    let pairs = args.width / 2;
    let row_length = args.positions.width();
    context.for_rows(tiling.split, [cos, sin], |rows, tables| {
        dispatch!(context.token(), |simd| for row in rows {
            let position = args.positions.indices(row / row_length).get(row % row_length);
            for first in (0..pairs).step_by(LANES) {
                let mut angles = [0.0; LANES];
                if let Some(given) = &args.frequencies {
                    let products = given.row::<f32>(0).load(simd, first) * simd.splat(position as f32);
                    angles = products.to_array().map(f64::from);
                } else {
                    for (angle, frequency) in angles.iter_mut().zip(&tiling.frequencies[first..]) {
                        *angle = position as f64 * frequency;
                    }
                }
                for (table, values) in tables.iter().zip(cos_and_sin(&angles, tiling.scale)) {
                    with_float!(args.dtype, T => {
                        store_twice::<_, T>(simd, table.row(row), first, values, args.interleaved)
                    });
                }
            }
        })
    });
    Ok(())
}

/// Both times `scale`. The first loop has no branch and no call, so that the compiler can vectorise it.
#[inline(always)]
fn cos_and_sin(angles: &[f64; LANES], scale: f64) -> [[f32; LANES]; 2] {
    /// Adding this rounds to an integer, and leaves that in the low bits.
    const ROUND: f64 = (3u64 << 51) as f64;
    let mut cosines = [0.0; LANES];
    let mut sines = [0.0; LANES];
    for lane in 0..LANES {
        let quarter_turns = angles[lane] * FRAC_2_PI;
        let rounded = quarter_turns + ROUND;
        let (cos, sin) = near_zero((quarter_turns - (rounded - ROUND)) * FRAC_PI_2);
        let quadrant = rounded.to_bits();
        let (cos, sin) = if quadrant & 1 == 0 { (cos, sin) } else { (-sin, cos) };
        let signed_scale = if quadrant & 2 == 0 { scale } else { -scale };
        cosines[lane] = (cos * signed_scale) as f32;
        sines[lane] = (sin * signed_scale) as f32;
    }
    for (lane, angle) in angles.iter().enumerate().filter(|(_, angle)| angle.abs() > MAX_REDUCED) {
        cosines[lane] = (angle.cos() * scale) as f32;
        sines[lane] = (angle.sin() * scale) as f32;
    }
    [cosines, sines]
}

/// The Taylor series of the cosine and the sine, which are within 2^-32 up to an eighth of a turn.
#[inline(always)]
fn near_zero(angle: f64) -> (f64, f64) {
    let square = angle * angle;
    let series = |[a, b, c, d, e]: [f64; 5]| {
        1.0 + square * (a + square * (b + square * (c + square * (d + square * e))))
    };
    let cos = series([-1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0]);
    let sinc = series([-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0, -1.0 / 39_916_800.0]);
    (cos, angle * sinc)
}

/// Stores the values of the pairs from `first` at both features of each.
#[inline(always)]
fn store_twice<S: Simd, T: Float>(
    simd: S,
    row: SpanMut<T>,
    first: usize,
    values: [f32; LANES],
    interleaved: bool,
) {
    let pairs = row.len() / 2;
    for half in 0..2 {
        if interleaved {
            let doubled = std::array::from_fn(|lane| values[(half * LANES + lane) / 2]);
            row.store(simd, 2 * first + half * LANES, simd.vector(doubled));
        } else {
            row.slice(half * pairs..(half + 1) * pairs).store(simd, first, simd.vector(values));
        }
    }
}
