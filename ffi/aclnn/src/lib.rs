//! `libcust_opapi.so`: the C functions of each operator.
//!
//! `build.rs` writes them from `ops.json`. Each only gathers its arguments; [`arguments`] reads them
//! by the operator's definition, and [`call`] plans and runs.

mod arguments;
mod call;
#[cfg(communicators)]
mod communicator;
#[cfg(groups)]
mod group;
mod npu;
mod operand;
mod runtime;

#[allow(non_snake_case, reason = "the exported names are C's")]
mod exports {
    use opwright_abi::{Launch, Opaque, Status};

    use crate::arguments::{Arguments, Slot};
    use crate::call;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
