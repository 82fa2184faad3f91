//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Nothing checks their arguments: they panic on shapes that `host` would refuse, and on rows that are not dense.

use std::ops::Range;

use crate::host::receipt::{HEADER, Receipt};
pub use crate::host::total_rows;
pub use crate::kernel::cpu::copies::all_to_all;
pub use crate::kernel::cpu::experts::{dispatch, send_back};
pub use crate::kernel::cpu::gather::all_gather;
pub use crate::kernel::cpu::reduce::{all_reduce, reduce_scatter};
pub use crate::tiling::collectives::{AllToAllTiling, Order, Segments};
pub use crate::tiling::experts::ExpertsTiling;
pub use crate::tiling::gather::GatherTiling;
pub use crate::tiling::reduce::ReduceTiling;

/// Where a dispatch's handle says how many rows rank `from` has sent to the experts up to `expert`.
pub fn sent_rows_index(experts: usize, from: usize, expert: usize) -> usize {
    HEADER + from * experts + expert
}

/// Where a dispatch's handle has each slot's place among the rows that this rank sent.
pub fn slots_in_handle(ranks: usize, experts: usize, [tokens, k]: [usize; 2]) -> Range<usize> {
    Receipt { ranks, experts, tokens, k }.slots()
}

/// The elements in the handle of a dispatch of `[tokens, k]` ids.
pub fn handle_len(ranks: usize, experts: usize, [tokens, k]: [usize; 2]) -> usize {
    Receipt { ranks, experts, tokens, k }.len()
}
