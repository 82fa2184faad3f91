//! Sequences that end a fixed gap before the end of their tensor.

use opwright_core::{Result, ensure};

use crate::host::{absent, present};
use crate::lowering::Operand;

/// Padding needs a number, lengths, and a batch of equally long entries.
pub(super) fn check_padding(
    name: &str,
    padding: Option<Operand>,
    (lengths_name, lengths): (&str, Option<&[i64]>),
    is_batched: bool,
) -> Result<()> {
    let Some(gap) = padding else { return Ok(()) };
    ensure!(!gap.is_empty(), Shape, name, "one number", gap);
    if !is_batched {
        absent(name, &padding, " unless the batch is one padded tensor")?;
    }
    present(lengths_name, lengths, "with a padding size").map(drop)
}

/// Where a sequence of `len` starts among `room` positions, if `padding` follows it.
pub(super) fn start(name: &str, padding: Option<Operand>, len: usize, room: usize) -> Result<usize> {
    let Some(gap) = padding.map(|padding| padding.integer(0).max(0) as usize) else { return Ok(0) };
    let expected = || format!("at most {}, after a sequence of {len} in {room}", room - len);
    ensure!(gap <= room - len, Index, name, expected(), gap);
    Ok(room - len - gap)
}
