use opwright_core::{
    Accepts, DType, Draw, Layout, MAX_RANK, Output, Result, Tensor, ensure, expect, operator,
};

use crate::{kernel, tiling};

pub(super) const NUMBER: Accepts = Accepts::dtypes(&[
    DType::F32,
    DType::F16,
    DType::Bf16,
    DType::I8,
    DType::U8,
    DType::I16,
    DType::I32,
    DType::I64,
]);

operator! {
    /// Adds two tensors, broadcasting them against each other as NumPy does.
    ///
    /// Floats are computed in f32 and rounded once. Integers wrap around.
    pub fn add -> Add, ADD;
    formula: "out = x + alpha * y",
    required {
        /// Any shape.
        x: tensor(NUMBER),
        /// Of x's dtype, with a shape that broadcasts against x's.
        y: tensor(NUMBER),
    }
    optional {
        /// The factor of y. For integer tensors it must be whole.
        alpha: value(f64) = 1.0,
    }
    outputs {
        /// The sum.
        out: Output::new("x", "broadcast_shapes(x.shape, y.shape)").may_replace(&["x", "y"]),
    }
    infer: infer,
    tiling: tiling::elementwise::add,
    cpu: kernel::cpu::elementwise::add,
    cuda: tiling::cuda::add => kernel::cuda::add,
    ascend: tiling::ascend::add => kernel::ascend::add,
    reference: kernel::reference::elementwise::add,
    samples: samples,
}

fn infer(Add { x, y, alpha }: &Add<Layout>) -> Result<[Layout; 1]> {
    expect::dtype("y", y, x.dtype())?;
    expect::finite("alpha", *alpha)?;
    let whole = alpha.fract() == 0.0 && alpha.abs() < 2f64.powi(53);
    ensure!(
        x.dtype().is_float() || whole,
        Value,
        "alpha",
        "a whole number below 2^53, for integer tensors",
        alpha
    );
    Ok([broadcast(x, y)?])
}

/// A dense tensor of the shape that both broadcast to.
pub(super) fn broadcast(x: &Layout, y: &Layout) -> Result<Layout> {
    let rank = x.rank().max(y.rank());
    let extent = |tensor: &Layout, axis: usize| {
        (axis + tensor.rank()).checked_sub(rank).map_or(1, |own| tensor.shape()[own])
    };
    let mut shape = [0; MAX_RANK];
    for (axis, joint) in shape[..rank].iter_mut().enumerate() {
        let (of_x, of_y) = (extent(x, axis), extent(y, axis));
        ensure!(
            of_x == of_y || of_x == 1 || of_y == 1,
            Shape,
            "y",
            format!("a shape that broadcasts against {x}"),
            y
        );
        *joint = if of_x == 1 { of_y } else { of_x };
    }
    Layout::new(x.dtype(), &shape[..rank])
}

/// Pairs that broadcast in every way.
pub(super) const SAMPLE_SHAPES: [(&[usize], &[usize]); 12] = [
    (&[], &[]),
    (&[0, 5], &[5]),
    (&[15], &[15]),
    (&[16], &[]),
    (&[1], &[17]),
    (&[3, 67], &[3, 67]),
    (&[5, 1], &[5, 1]),
    (&[4, 1], &[1, 33]),
    (&[2, 3, 31], &[31]),
    (&[2, 1, 3, 16], &[4, 1, 1]),
    (&[2, 1, 2, 1, 2, 1, 2, 3], &[2, 1, 2, 1, 2, 1, 3]),
    (&[37, 257], &[37, 257]),
];

fn samples(draw: &mut Draw) -> Vec<Add<Tensor>> {
    let mut cases = Vec::new();
    for ((x, y), &integer) in SAMPLE_SHAPES.into_iter().zip(NUMBER.dtypes[3..].iter().cycle()) {
        cases.push(Add::new(draw.floats(x), draw.floats(y)));
        cases.push(Add::new(draw.floats(x), draw.floats(y)).alpha(-0.3));
        cases
            .push(Add::new(draw.integers(integer, x, 0..127), draw.integers(integer, y, 0..127)).alpha(-3.0));
    }
    cases
}
