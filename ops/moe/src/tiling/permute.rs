use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::Permute;

/// The tiling of [`permute`](crate::permute()).
pub struct PermuteTiling {
    pub(crate) sort: SortTiling,
    /// Over slots, in the order of their tokens, so that `x` is read from memory once. An item also
    /// clears the row of its number, if no slot has that.
    pub(crate) split: Split,
    workspace: WorkspaceLayout,
}

pub(crate) fn permute(
    args: &Permute<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<PermuteTiling> {
    PermuteTiling::with_bins([&args.x, &args.ids, &outputs[0]], bins(args, outputs), hardware)
}

pub(super) fn bins(args: &Permute<Layout>, outputs: &[Layout]) -> Bins {
    Bins {
        kept: args.first_expert..args.first_expert + outputs[2].len(),
        capacity: args.capacity.unwrap_or(usize::MAX),
        pad: args.pad,
        ..Bins::experts(args.experts)
    }
}

impl PermuteTiling {
    /// For `x`, `ids` and the rows that come out, with every expert padded to `capacity` if there is one.
    pub fn new(
        tensors: [&Layout; 3],
        experts: usize,
        capacity: Option<usize>,
        hardware: &Hardware,
    ) -> Result<Self> {
        let bins = Bins {
            capacity: capacity.unwrap_or(usize::MAX),
            pad: capacity.is_some(),
            ..Bins::experts(experts)
        };
        Self::with_bins(tensors, bins, hardware)
    }

    fn with_bins([x, ids, rows]: [&Layout; 3], bins: Bins, hardware: &Hardware) -> Result<Self> {
        let mut workspace = WorkspaceLayout::default();
        let sort = SortTiling::new(ids, bins, &mut workspace)?;
        let split = Split::even(ids.len().max(rows.rows()), Work::bytes(x.bytes() + rows.bytes()), hardware);
        Ok(Self { sort, split, workspace })
    }
}

impl Tiling for PermuteTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.sort.phase(), Phase::new("copy rows", "scatter", self.split)]
    }
}
