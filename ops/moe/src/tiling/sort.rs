use opwright_core::{Layout, Phase, Region, Result, Split, WorkspaceLayout, ensure};

/// The workspace of a sort of slots by expert. The kernel takes the regions in this order.
pub(crate) struct SortTiling {
    pub(crate) ends: Region<usize>,
    pub(crate) row_of_slot: Region<i32>,
}

impl SortTiling {
    pub(crate) fn new(ids: &Layout, experts: usize, workspace: &mut WorkspaceLayout) -> Result<Self> {
        ensure!(i32::try_from(ids.len()).is_ok(), Shape, "ids", "fewer than 2^31 slots", ids);
        Ok(Self { ends: workspace.reserve(&[experts]), row_of_slot: workspace.reserve(&[ids.len()]) })
    }

    /// One thread sorts: a slot takes a few cycles, and moving its row takes hundreds.
    pub(crate) fn phase(&self) -> Phase {
        Phase::new("sort by expert", "counting_sort", Split::each(1, 1))
    }
}
