//! What the entry points for routing maps share.
//!
//! Their index has A *entries*. Without padding an entry is a slot, in the order of its token's marks, and holds a row.
//! With padding it is a row, and holds a token. Either way it belongs to one *cell* of the `[R, E]` map.

use opwright_core::DType::{Bool, F32, I8, I32};
use opwright_core::{Accepts, Result, ensure, expect, with_float};
use opwright_simd::Float;

use super::gradients::Backward;
use super::{elements, flat};
use crate::lowering::{Operand, Steps};

pub(super) const MAP: Accepts = Accepts::dtypes(&[Bool, I8]);

/// The token and the expert of each entry.
#[derive(Clone, Copy)]
pub(super) enum Cells<'a> {
    /// The `[R, K]` experts that are marked.
    Marked(Operand<'a>),
    /// Each entry's token, and its row if that is not its number. Each expert has `capacity` rows.
    Padded { tokens: Operand<'a>, rows: Option<Operand<'a>>, capacity: usize },
}

impl<'a> Cells<'a> {
    /// Fails unless every token has `k` marks.
    pub(super) fn marked(map: Operand<'a>, k: usize, steps: &mut Steps<'a>) -> Result<Self> {
        let experts = steps.scratch(I32, &[map.rows(), k])?;
        let counts = steps.scratch(I32, &[map.rows(), 1])?;
        ensure!(i32::try_from(map.len()).is_ok(), Shape, "map", "fewer than 2^31 elements", map);
        steps.rows("list the marks", [experts, counts], &|token, [experts, count]| {
            let mut marks = 0;
            for (expert, _) in map.view().row::<u8>(token).iter().enumerate().filter(|&(_, mark)| mark != 0) {
                if marks < k {
                    experts.set_integer(marks, expert as i64);
                }
                marks += 1;
            }
            count.set_integer(0, marks as i64);
        })?;
        let counts = counts.reshape(&[map.rows()])?;
        steps.serial("check the marks", [], |[]| {
            elements(&counts).enumerate().try_for_each(|(token, count)| {
                let expected = || format!("{k} marks for every token, as there are {} rows", experts.len());
                ensure!(count == k as i64, Index, "map", expected(), format!("{count} for token {token}"));
                Ok(())
            })
        })?;
        Ok(Self::Marked(experts))
    }

    /// Calls `visit` with each entry, its token and its expert.
    #[inline]
    pub(super) fn for_each(self, mut visit: impl FnMut(usize, usize, usize)) {
        match self {
            Self::Marked(experts) => {
                let k = experts.width();
                for token in 0..experts.rows() {
                    for (choice, expert) in experts.view().row::<i32>(token).iter().enumerate() {
                        visit(token * k + choice, token, expert as usize);
                    }
                }
            }
            Self::Padded { tokens, rows, capacity } => {
                let rows = rows.map(|rows| rows.view().row::<i32>(0));
                for (entry, token) in elements(&tokens).enumerate() {
                    let row = rows.map_or(entry as u32, |rows| rows.get(entry) as u32);
                    visit(entry, token as usize, (row / capacity as u32) as usize);
                }
            }
        }
    }

    /// Each entry's element of `probs`, as `f32` of `[R, K]`, or with padding `[A, 1]`.
    pub(super) fn gather(self, probs: Operand<'a>, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let weights = match self {
            Self::Marked(experts) => steps.scratch(F32, experts.shape())?,
            Self::Padded { tokens, .. } => steps.scratch(F32, &[tokens.len(), 1])?,
        };
        let (experts, probs) = (probs.width(), flat(probs, steps)?);
        steps.serial("gather the weights", [weights], |[weights]| {
            let weights = weights.as_mut_slice::<f32>();
            with_float!(probs.dtype(), T => {
                let probs = probs.view().row::<T>(0);
                self.for_each(|entry, token, expert| weights[entry] = probs.get(token * experts + expert).widen());
            });
            Ok(())
        })?;
        Ok(weights)
    }

    /// Writes each entry's `value` to its cell of `out`, and zeros to the others.
    pub(super) fn scatter(
        self,
        value: impl Fn(usize) -> f32,
        out: Operand<'a>,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let (experts, cells) = (out.width(), flat(out, steps)?);
        steps.serial("scatter the gradient", [cells], |[written]| {
            with_float!(out.dtype(), T => {
                let cells = written.row::<T>(0);
                cells.clear();
                self.for_each(|entry, token, expert| cells.set(token * experts + expert, T::narrow(value(entry))));
            });
            Ok(())
        })?;
        steps.write_back_reshaped(cells, out)
    }
}

/// K or C: the entries of an index for each of `count` tokens or experts.
pub(super) fn share(argument: &str, index: &Operand, count: usize, owners: &str) -> Result<usize> {
    let [len] = expect::axes(argument, index, ["A"])?;
    let expected = || format!("equally many elements for each of {count} {owners}");
    ensure!(len.is_multiple_of(count), Shape, argument, expected(), index);
    Ok(len.checked_div(count).unwrap_or(0))
}

/// Adds each row, weighted, to the token that `tokens` gives it.
///
/// Padding can give one token a row of every expert. The backward pass of `unpermute` takes such uneven lists, and with
/// the roles of rows and tokens exchanged it is this very sum.
pub(super) fn add_to_tokens<'a>(
    rows: Operand<'a>,
    tokens: Operand<'a>,
    weights: Option<Operand<'a>>,
    out: Operand<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let slots = tokens.with_axis(1)?;
    Backward { grad: rows, rows: None, slots, weights, tokens: None, assigns: false }
        .lower(out, steps)
        .map(drop)
}
