//! `libcust_opapi.so`: the C functions of each operator.
//!
//! `build.rs` writes them from `ops.json`. Each only gathers its arguments; `arguments` reads them
//! by the operator's definition, and `call` plans and runs.
//!
//! ```c
//! uint64_t size;
//! aclOpExecutor* executor;
//! aclnnOwAddOptions options = aclnnOwAddDefaults();
//! if (aclnnOwAddGetWorkspaceSize(x, y, &options, out, &size, &executor) == ACLNN_SUCCESS) {
//!     void* workspace = size ? malloc(size) : NULL;
//!     aclnnOwAdd(workspace, size, executor, NULL);
//!     free(workspace);
//! }
//! ```

mod arguments;
mod call;
#[cfg(communicators)]
mod communicator;
mod foreign_program;
#[cfg(groups)]
mod group;
mod npu;
mod operand;
mod program;
mod runtime;

// For the C++ interface.
pub use foreign_program::{ForeignProgram, output_slots};

#[allow(non_snake_case, reason = "the exported names are C's")]
mod exports {
    use opwright_abi::{Launch, Opaque, Status};

    use crate::arguments::{Arguments, Slot};
    use crate::call;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
