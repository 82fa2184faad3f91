//! Time is sequential, so tasks share out the sequences, and the heads or channels of each.

pub(crate) mod causal_conv;
pub(crate) mod cuda;
pub(crate) mod scan;
pub(crate) mod scan_backward;

use opwright_core::{Layout, Region, WorkspaceLayout};

use crate::host::batch::Batch;

/// A slot, and a sequence that uses it. Sorted, a slot's writers come before its readers.
pub(crate) type SlotUse = [usize; 3];

impl Batch<Layout> {
    /// Room to list every use of a slot, and so to find those that conflict.
    fn reserve_uses(&self, workspace: &mut WorkspaceLayout) -> Region<SlotUse> {
        let by_tokens = self.token_slots.map_or(0, |slots| slots.len());
        workspace.reserve(&[self.slots.len().saturating_mul(2).saturating_add(by_tokens)])
    }

    /// The items of a loop that has `each` for every sequence. There are none if nothing is written.
    fn items(&self, each: usize, out: &Layout, states: &Layout) -> usize {
        if out.is_empty() && states.is_empty() { 0 } else { each.saturating_mul(self.slots.len()) }
    }
}
