//! Definitions, argument checks and sample cases. The samples are for a group of one.

pub(crate) mod all_gather;
pub(crate) mod all_gather_matmul;
pub(crate) mod all_reduce;
pub(crate) mod all_to_all;
pub(crate) mod barrier;
pub(crate) mod matmul_all_reduce;
pub(crate) mod matmul_all_reduce_add_rms_norm;
pub(crate) mod matmul_reduce_scatter;
pub(crate) mod moe_combine;
pub(crate) mod moe_dispatch;
pub(crate) mod receipt;
pub(crate) mod reduce_scatter;

use opwright_comm::Group;
use opwright_core::{
    Accepts, DType, Draw, Error, ErrorKind, Handle, Layout, MAX_RANK, Result, Tensor, ensure, expect,
};
use opwright_gemm::WeightShape;

/// For the collectives that only move elements.
const ANY: Accepts = Accepts::dtypes(DType::ALL);

/// For the plain collectives: no elements, one, and rows on both sides of a block of the sum.
const SAMPLE_SHAPES: [&[usize]; 5] = [&[0, 4], &[3, 0], &[1], &[2, 3, 65], &[7, 63]];

pub(crate) fn world_size(group: &Handle) -> Result<usize> {
    Ok(Group::from_handle(group)?.world_size())
}

/// An axis of x, which counts from the last if it is negative.
pub(crate) fn axis_of(x: &Layout, axis: i64) -> Result<usize> {
    expect::width("x", x)?;
    let rank = x.rank() as i64;
    ensure!((-rank..rank).contains(&axis), Value, "axis", format!("{} to {}", -rank, rank - 1), axis);
    Ok(axis.rem_euclid(rank) as usize)
}

/// A dense tensor like x, but for one axis.
fn with_extent(x: &Layout, axis: usize, extent: usize) -> Result<Layout> {
    let mut shape = [0; MAX_RANK];
    shape[..x.rank()].copy_from_slice(x.shape());
    shape[axis] = extent;
    Layout::new(x.dtype(), &shape[..x.rank()]).map_err(|error| error.of_argument("x"))
}

/// Each rank's part of an axis of x.
fn equal_share(x: &Layout, axis: usize, ranks: usize) -> Result<usize> {
    let extent = x.shape()[axis];
    ensure!(
        extent.is_multiple_of(ranks),
        Shape,
        "x",
        format!("an axis {axis} that {ranks} ranks can share equally"),
        x
    );
    Ok(extent / ranks)
}

/// Checks that a list has `len` counts of rows, and returns their sum.
pub fn total_rows(argument: &str, counts: &[i64], len: usize) -> Result<usize> {
    ensure!(counts.len() == len, Shape, argument, format!("{len} counts"), counts.len());
    let mut total = 0i64;
    for &count in counts {
        ensure!(count >= 0, Value, argument, "counts of 0 or more", count);
        let overflow = || Error::new(ErrorKind::Value, argument, "a sum that fits 63 bits", "more");
        total = total.checked_add(count).ok_or_else(overflow)?;
    }
    Ok(total as usize)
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
