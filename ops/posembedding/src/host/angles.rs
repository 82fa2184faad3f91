//! The arguments that all forms of the rotation share.

use opwright_core::{Accepts, Draw, FLOAT, Layout, Result, Tensor, ensure, expect};

pub(super) const TABLE: Accepts = FLOAT.picked_by(&["positions"]);

#[derive(Clone, Copy)]
pub(crate) struct Angles<T> {
    pub(crate) cos: T,
    pub(crate) sin: T,
    pub(crate) positions: Option<T>,
    pub(crate) interleaved: bool,
}

impl Angles<Layout> {
    /// Checks that they can rotate `x`, the argument `name`.
    pub(super) fn check(&self, name: &str, x: &Layout) -> Result<()> {
        let Self { cos, sin, positions, .. } = self;
        let (features, rotated) = (expect::width(name, x)?, expect::width("cos", cos)?);
        let fits = rotated <= features && rotated.is_multiple_of(2);
        ensure!(fits, Shape, "cos", format!("an even width of at most {features}, like {name}'s"), cos);
        expect::dtype_or_f32("cos", cos, x.dtype())?;
        ensure!(sin.dtype() == cos.dtype(), Type, "sin", format!("{}, like cos", cos.dtype()), sin);
        expect::shape("sin", sin, cos.shape())?;
        let Some(positions) = positions else {
            return expect::broadcasts("cos", cos, x.with_width(rotated)?.shape());
        };
        expect::axes("cos", cos, ["positions", "R"])?;
        let fits = matches!(x.rank().checked_sub(positions.rank()), Some(1 | 2))
            && positions.shape().iter().zip(x.shape()).all(|(&own, &extent)| own == extent || own == 1);
        ensure!(
            fits,
            Shape,
            "positions",
            format!("all but the last one or two axes of {name}, {x}"),
            positions
        );
        Ok(())
    }
}

/// The shapes of `x`, of the tables and, unless it is empty, of the positions. Halves lie around one vector.
const SHAPES: [[&[usize]; 3]; 18] = [
    [&[0, 4, 8], &[0, 1, 8], &[]],
    [&[3, 5], &[0], &[]],
    [&[2], &[2], &[]],
    [&[3, 30], &[3, 30], &[]],
    [&[3, 1, 32], &[3, 1, 32], &[]],
    [&[2, 3, 34], &[34], &[]],
    [&[2, 3, 5, 64], &[5, 64], &[]],
    [&[2, 3, 5, 16], &[2, 1, 5, 16], &[]],
    [&[4, 3, 1, 80], &[4, 1, 1, 32], &[]],
    [&[5, 2, 67], &[5, 1, 18], &[]],
    [&[2, 1, 2, 1, 2, 1, 2, 6], &[2, 1, 1, 1, 2, 4], &[]],
    [&[19, 7, 128], &[19, 1, 128], &[]],
    [&[0, 2, 8], &[1, 8], &[0]],
    [&[1, 1, 4], &[3, 4], &[1]],
    [&[7, 30], &[9, 30], &[7]],
    [&[5, 5, 64], &[40, 64], &[5]],
    [&[2, 3, 2, 35], &[11, 34], &[2, 3]],
    [&[2, 3, 4, 16], &[11, 8], &[2, 1, 4]],
];

/// An `x` with each. The two entries of an angle differ, which shows a kernel that reads only one.
pub(super) fn samples(draw: &mut Draw) -> Vec<(Tensor, Angles<Tensor>)> {
    let mut cases = Vec::new();
    for [x, table, positions] in SHAPES {
        for interleaved in [false, true] {
            let cos = draw.parameter(table);
            let sin = draw.tensor(cos.dtype(), table, |draw, _| draw.number());
            let positions = (!positions.is_empty()).then(|| {
                let values: Vec<_> =
                    (0..positions.iter().product()).map(|_: usize| draw.below(table[0]) as i64).collect();
                draw.indices(positions, &values)
            });
            cases.push((draw.scaled(x, 4.0), Angles { cos, sin, positions, interleaved }));
        }
    }
    cases
}

/// Gives an operator's arguments the method `angles`.
macro_rules! has_angles {
    ($Args:ident) => {
        impl<T: Copy> $Args<T> {
            pub(crate) fn angles(&self) -> $crate::host::angles::Angles<T> {
                let Self { cos, sin, positions, interleaved, .. } = *self;
                $crate::host::angles::Angles { cos, sin, positions, interleaved }
            }
        }
    };
}
pub(super) use has_angles;
