use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::Permute;

pub(crate) struct PermuteTiling {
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
    let mut workspace = WorkspaceLayout::default();
    let sort = SortTiling::new(&args.ids, bins(args, outputs), &mut workspace)?;
    let work = Work::bytes(args.x.bytes() + outputs[0].bytes());
    let split = Split::even(args.ids.len().max(outputs[0].rows()), work, hardware);
    Ok(PermuteTiling { sort, split, workspace })
}

pub(super) fn bins(args: &Permute<Layout>, outputs: &[Layout]) -> Bins {
    Bins {
        kept: args.first_expert..args.first_expert + outputs[2].len(),
        capacity: args.capacity.unwrap_or(usize::MAX),
        pad: args.pad,
        ..Bins::experts(args.experts)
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
