//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Nothing checks their arguments: they panic on shapes that `host` would refuse, and on rows that are not dense.

use crate::host::receipt::{HEADER, Receipt};
pub use crate::kernel::cpu::experts::dispatch;
pub use crate::kernel::cpu::gather::all_gather;
pub use crate::kernel::cpu::reduce::{all_reduce, reduce_scatter};
pub use crate::tiling::experts::ExpertsTiling;
pub use crate::tiling::gather::GatherTiling;
pub use crate::tiling::reduce::ReduceTiling;

/// Where a dispatch's handle says how many rows rank `from` has sent to the experts up to `expert`.
pub fn sent_rows_index(experts: usize, from: usize, expert: usize) -> usize {
    HEADER + from * experts + expert
}

/// The elements in the handle of a dispatch of `[tokens, k]` ids.
pub fn handle_len(ranks: usize, experts: usize, [tokens, k]: [usize; 2]) -> usize {
    Receipt { ranks, experts, tokens, k }.len()
}
