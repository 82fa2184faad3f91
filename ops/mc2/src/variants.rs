//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Nothing checks their arguments: they panic on shapes that `host` would refuse, and on rows that are not dense.

use crate::host::receipt::Receipt;
pub use crate::kernel::cpu::experts::dispatch;
pub use crate::kernel::cpu::gather::all_gather;
pub use crate::kernel::cpu::reduce::{all_reduce, reduce_scatter};
pub use crate::tiling::experts::ExpertsTiling;
pub use crate::tiling::gather::GatherTiling;
pub use crate::tiling::reduce::ReduceTiling;

/// The elements in the handle of a dispatch of `[tokens, k]` ids.
pub fn handle_len(ranks: usize, experts: usize, [tokens, k]: [usize; 2]) -> usize {
    Receipt { ranks, experts, tokens, k }.len()
}
