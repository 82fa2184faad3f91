//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`, and the
//! NPU's sort is for `mc2`.
//!
//! Nothing checks their arguments: they panic on shapes that `host` would refuse, and on rows that are not dense.

pub use crate::host::quantized_permute::check_table;
pub use crate::kernel::cpu::permute::run as permute;
pub use crate::kernel::cpu::quantized_permute::run as quantized_permute;
pub use crate::kernel::cpu::route::route;
pub use crate::kernel::cpu::unpermute::{Addends, unpermute};
pub use crate::kernel::cpu::unpermute_backward::{
    run as unpermute_backward, run_listed as unpermute_backward_listed,
};
pub use crate::tiling::ascend::spread as spread_on_npu;
pub use crate::tiling::permute::PermuteTiling;
pub use crate::tiling::quantized_permute::QuantizedPermuteTiling;
pub use crate::tiling::route::RouteTiling;
pub use crate::tiling::unpermute::UnpermuteTiling;
pub use crate::tiling::unpermute_backward::UnpermuteBackwardTiling;
