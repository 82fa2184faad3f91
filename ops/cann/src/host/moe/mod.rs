//! The routing operators of a mixture of experts. R is the tokens, H their width, E the experts and K the
//! choices of each token.

pub(crate) mod gating;
pub(crate) mod permute;
pub(crate) mod unpermute;

use std::ops::Range;

use opwright_core::{Result, ensure};

use crate::lowering::{Operand, Steps};

/// One element of a tensor of indices, which must be within `range`.
pub(super) fn index_in(argument: &str, indices: &Operand, at: usize, range: Range<i64>) -> Result<i64> {
    let index = indices.integer(at);
    let expected = || match range.end {
        i64::MAX => format!("{} or more", range.start),
        end => format!("{} to {}", range.start, end - 1),
    };
    ensure!(range.contains(&index), Index, argument, expected(), format!("{index} at element {at}"));
    Ok(index)
}

/// Writes `ends` as they are, or the count that each adds.
pub(super) fn write_counts(ends: Operand, cumulative: bool, out: Operand, steps: &mut Steps) -> Result<()> {
    steps.rows("write the counts", [out], &|_, [out]| {
        let before = |expert: usize| {
            expert.checked_sub(1).filter(|_| !cumulative).map_or(0, |before| ends.integer(before))
        };
        (0..out.len()).for_each(|expert| out.set_integer(expert, ends.integer(expert) - before(expert)));
    })
}
