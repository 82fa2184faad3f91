use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::Permute;

/// The tiling of [`permute`](crate::permute()).
pub struct PermuteTiling {
    pub(crate) sort: SortTiling,
    /// Over slots, in the order of their tokens, so that `x` is read from memory once. An item also
    /// clears the row of its number, if no slot has that.
    pub(crate) split: Split,
    pub(crate) clears: bool,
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
    Bins::local(args, outputs[2].len())
}

impl PermuteTiling {
    /// For `x`, `ids` and the rows that come out, with every expert padded to `capacity` if there is one.
    pub fn new(
        tensors: [&Layout; 3],
        experts: usize,
        capacity: Option<usize>,
        hardware: &Hardware,
    ) -> Result<Self> {
        Self::with_bins(tensors, Bins::padded(experts, capacity), hardware)
    }

    /// Whether rows that no slot has are cleared, as they are by default.
    #[must_use]
    pub fn clearing(self, clears: bool) -> Self {
        Self { clears, ..self }
    }

    fn with_bins([x, ids, rows]: [&Layout; 3], bins: Bins, hardware: &Hardware) -> Result<Self> {
        let mut workspace = WorkspaceLayout::default();
        let sort = SortTiling::new(ids, bins, &mut workspace)?;
        let split = Split::even(ids.len().max(rows.rows()), Work::bytes(x.bytes() + rows.bytes()), hardware);
        Ok(Self { sort, split, clears: true, workspace })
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
