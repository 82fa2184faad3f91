use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::SortTiling;
use crate::Permute;

pub(crate) struct PermuteTiling {
    pub(crate) sort: SortTiling,
    /// Over slots, in the order of their tokens, so that `x` is read from memory once.
    pub(crate) split: Split,
    workspace: WorkspaceLayout,
}

pub(crate) fn permute(
    args: &Permute<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<PermuteTiling> {
    let mut workspace = WorkspaceLayout::default();
    let sort = SortTiling::new(&args.ids, args.experts, &mut workspace)?;
    let split = Split::even(args.ids.len(), Work::bytes(args.x.bytes() + outputs[0].bytes()), hardware);
    Ok(PermuteTiling { sort, split, workspace })
}

impl Tiling for PermuteTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.sort.phase(), Phase::new("copy rows", "scatter", self.split)]
    }
}
