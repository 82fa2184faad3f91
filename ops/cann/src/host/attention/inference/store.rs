//! The tensors that hold the keys, the values or the keys' rope features.

use std::ops::Range;

use opwright_core::{DType, Result, ensure};

use super::Inference;
use crate::host::attention::{Axes, extents};
use crate::host::typed;
use crate::lowering::{List, Numbers, Operand};

#[derive(Clone, Copy)]
pub(super) enum Store<'a> {
    /// `[B or 1, heads, S, D]`.
    Batched(Operand<'a>),
    /// A tensor in these axes for each sequence.
    Listed { members: List<'a>, axes: Axes, heads: usize },
    /// `[blocks, blockSize, heads, D]`, or for NZ `[blocks, blockSize, heads, D / c, c]`.
    Paged(Operand<'a>),
}

/// Where one head of one token is.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    /// The entry of the batch, the member of the list, or the block.
    pub(super) entry: usize,
    pub(super) head: usize,
    /// Within that entry.
    pub(super) position: usize,
}

impl<'a> Store<'a> {
    pub(super) fn of_tensor(name: &str, tensor: Operand<'a>, args: &Inference, heads: usize) -> Result<Self> {
        if args.table.is_none() {
            return args.axes().heads_first(name, tensor, heads).map(Self::Batched);
        }
        let pages = match tensor.rank() {
            3 => Axes("BSH").heads_first(name, tensor, heads)?,
            5 => {
                ensure!(
                    tensor.shape()[1] == heads,
                    Shape,
                    name,
                    format!("a pool with {heads} heads"),
                    tensor
                );
                tensor.transpose(2, 3)?
            }
            rank => {
                ensure!(rank == 4, Shape, name, "a pool of three, four or five axes", tensor);
                Axes("BNSD").heads_first(name, tensor, heads)?
            }
        };
        let size = args.block_size;
        let expected = || format!("1 or more, and that of the pool {tensor}");
        ensure!(size > 0 && pages.shape()[2] == size, Value, "block_size", expected(), size);
        pages.transpose(1, 2).map(Self::Paged)
    }

    /// The list must have dense rows.
    pub(super) fn of_list(
        name: &str,
        members: List<'a>,
        args: &Inference,
        heads: usize,
        sequences: usize,
    ) -> Result<Self> {
        if members.len() == 1 {
            return Self::of_tensor(name, members.get(0), args, heads);
        }
        let axes = args.axes();
        let fits = members.len() == sequences && args.table.is_none() && !axes.is_packed();
        let expected = "one tensor, or in a padded layout without pages one for each sequence";
        ensure!(fits, Shape, name, expected, members.len());
        members.iter().try_for_each(|member| axes.heads_first(name, member, heads).map(drop))?;
        Ok(Self::Listed { members, axes, heads })
    }

    /// How many tensors it has.
    pub(super) fn parts(&self) -> usize {
        if let Self::Listed { members, .. } = self { members.len() } else { 1 }
    }

    /// One of them, as the kernels take it.
    pub(super) fn part(&self, part: usize) -> Operand<'a> {
        match *self {
            Self::Batched(tensor) | Self::Paged(tensor) => tensor,
            Self::Listed { members, axes, heads } => {
                axes.heads_first("", members.get(part), heads).expect("every member has been checked")
            }
        }
    }

    pub(super) fn dtype(&self) -> DType {
        self.part(0).dtype()
    }

    /// D.
    pub(super) fn features(&self) -> usize {
        features(&self.part(0))
    }

    /// It must have the tokens of `keys`, in a batch of so many entries, with this dtype and D.
    pub(super) fn check(
        &self,
        name: &str,
        keys: &Self,
        batch: usize,
        dtype: DType,
        size: usize,
    ) -> Result<()> {
        let parts = keys.parts();
        ensure!(self.parts() == parts, Shape, name, format!("{parts} tensors, like the keys"), self.parts());
        for part in 0..parts {
            let [blocks, second, third, _] = extents(&keys.part(part));
            let entries = match self {
                Self::Batched(_) => batch,
                Self::Listed { .. } => 1,
                Self::Paged(_) => blocks,
            };
            let own = self.part(part);
            if own.rank() == 4 {
                typed(name, &own, &[dtype], &[entries, second, third, size])?;
            } else {
                typed(name, &own, &[dtype], &[entries, second, third, own.shape()[3], own.width()])?;
                ensure!(features(&own) == size, Shape, name, format!("{size} features"), features(&own));
            }
        }
        Ok(())
    }

    /// The runs of consecutive features that make up a slot's row.
    pub(super) fn strips(&self, slot: Slot) -> impl Iterator<Item = (Range<usize>, Numbers<'a>)> {
        let tensor = self.part(slot.entry);
        let [_, second, third, _] = extents(&tensor);
        let row = match self {
            Self::Batched(_) => (slot.entry * second + slot.head) * third + slot.position,
            Self::Listed { .. } => slot.head * third + slot.position,
            Self::Paged(_) => (slot.entry * second + slot.position) * third + slot.head,
        };
        let width = tensor.width();
        let count = features(&tensor).checked_div(width).unwrap_or(0);
        (0..count).map(move |strip| (strip * width..(strip + 1) * width, tensor.row(row * count + strip)))
    }
}

fn features(part: &Operand) -> usize {
    part.shape()[3..].iter().product()
}
