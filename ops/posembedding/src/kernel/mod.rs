//! The computations.

pub(crate) mod ascend;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;
pub(crate) mod tables;

use opwright_core::gpu::Rows;
use opwright_core::{MAX_RANK, Result, View};

use crate::host::angles::Angles;

/// `cos`, `sin` and `positions` for an accelerator. The positions, or else the tables, have a row for each of x's.
fn rows_of_angles(angles: &Angles<View>, x: &View) -> Result<[Rows; 3]> {
    let per_row =
        |tensor: View<'_>| Ok((&tensor.broadcast_to(x.with_width(tensor.width())?.shape())?).into());
    let Some(positions) = angles.positions else {
        return Ok([per_row(angles.cos)?, per_row(angles.sin)?, Rows::default()]);
    };
    let mut shape = [1; MAX_RANK];
    shape[..positions.rank()].copy_from_slice(positions.shape());
    Ok([(&angles.cos).into(), (&angles.sin).into(), per_row(positions.reshape(&shape[..x.rank()])?)?])
}
