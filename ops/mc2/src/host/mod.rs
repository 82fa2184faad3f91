//! Definitions, argument checks and sample cases. The samples are for a group of one.

pub(crate) mod all_gather_matmul;
pub(crate) mod matmul_all_reduce;
pub(crate) mod matmul_all_reduce_add_rms_norm;
pub(crate) mod matmul_reduce_scatter;
pub(crate) mod moe_combine;
pub(crate) mod moe_dispatch;
pub(crate) mod receipt;

use opwright_comm::Group;
use opwright_core::{Draw, Handle, Layout, Result, Tensor, expect};
use opwright_gemm::WeightShape;

pub(crate) fn world_size(group: &Handle) -> Result<usize> {
    Ok(Group::from_handle(group)?.world_size())
}

/// Checks the operands that all four products have, and returns N.
fn columns(x: &Layout, weight: &Layout, bias: Option<&Layout>) -> Result<usize> {
    let columns = WeightShape::matrix("weight", weight, x)?.expect_same_dtype("weight")?.columns;
    bias.map_or(Ok(()), |bias| expect::parameter("bias", bias, x.dtype(), &[columns]))?;
    Ok(columns)
}

fn alone() -> Handle {
    (&Group::alone().expect("a group of one needs only memory")).into()
}

/// Calls `case` with an x, a weight, a group and perhaps a bias, for each sample shape.
fn product_samples<T>(
    draw: &mut Draw,
    case: impl Fn(&mut Draw, Tensor, Tensor, Handle, Option<Tensor>) -> T,
) -> Vec<T> {
    // M, N and K. The engine's own edges are `linear`'s to test: these are those of the sum and the chunks,
    // and a K that every block format fits.
    let shapes = [
        [0, 5, 4],
        [2, 0, 4],
        [3, 18, 0],
        [1, 1, 1],
        [1, 200, 33],
        [2, 63, 16],
        [2, 5, 256],
        [7, 65, 31],
        [600, 3, 5],
    ];
    let group = alone();
    let sample = |(index, [rows, columns, inner]): (usize, [usize; 3])| {
        let (x, weight) = (draw.floats(&[rows, inner]), draw.floats(&[columns, inner]));
        let bias = index.is_multiple_of(2).then(|| draw.parameter(&[columns]));
        case(draw, x, weight, group.clone(), bias)
    };
    shapes.into_iter().enumerate().map(sample).collect()
}
