use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::UnpermuteBackward;

pub(crate) struct UnpermuteBackwardTiling {
    /// By row, since several slots may name one.
    pub(crate) sort: SortTiling,
    /// The slots, in that order.
    pub(crate) order: Region<u32>,
    /// Over rows.
    pub(crate) split: Split,
    workspace: WorkspaceLayout,
}

pub(crate) fn unpermute_backward(
    args: &UnpermuteBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<UnpermuteBackwardTiling> {
    let (rows, mut workspace) = (args.rows.rows(), WorkspaceLayout::default());
    let bins = Bins { argument: "slots", noun: "a row", ..Bins::experts(rows) };
    Ok(UnpermuteBackwardTiling {
        sort: SortTiling::new(&args.slots, bins, &mut workspace)?,
        order: workspace.reserve(&[args.slots.len()]),
        split: Split::even(rows, Work::bytes(args.rows.bytes().saturating_mul(3)), hardware),
        workspace,
    })
}

impl Tiling for UnpermuteBackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.sort.phase(), Phase::new("differentiate", "gather", self.split)]
    }
}
