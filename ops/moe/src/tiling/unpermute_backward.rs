use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::UnpermuteBackward;

/// The tiling of [`unpermute_backward`](crate::unpermute_backward()).
pub struct UnpermuteBackwardTiling {
    /// By row, since several slots may name one.
    pub(crate) sort: SortTiling,
    /// The slots, in that order.
    pub(crate) order: Region<u32>,
    /// Over rows.
    pub(crate) split: Split,
    pub(crate) assigns: bool,
    workspace: WorkspaceLayout,
}

pub(crate) fn unpermute_backward(
    args: &UnpermuteBackward<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<UnpermuteBackwardTiling> {
    UnpermuteBackwardTiling::new(&args.rows, &args.slots, false, hardware)
}

impl UnpermuteBackwardTiling {
    /// If it `assigns`, a row gets the gradient of the last slot that names it, and is left alone if none does.
    pub fn new(rows: &Layout, slots: &Layout, assigns: bool, hardware: &Hardware) -> Result<Self> {
        let mut workspace = WorkspaceLayout::default();
        let bins = Bins { argument: "slots", noun: "a row", ..Bins::experts(rows.rows()) };
        Ok(Self {
            sort: SortTiling::new(slots, bins, &mut workspace)?,
            order: workspace.reserve(&[slots.len()]),
            split: Split::even(rows.rows(), Work::bytes(rows.bytes().saturating_mul(3)), hardware),
            assigns,
            workspace,
        })
    }
}

impl Tiling for UnpermuteBackwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![self.sort.phase(), Phase::new("differentiate", "gather", self.split)]
    }
}
