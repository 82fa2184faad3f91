//! `libcust_opapi.so`: three C functions for each operator.
//!
//! `build.rs` writes them from `ops.json`. Each only gathers its arguments; [`arguments`] reads them
//! by the operator's definition, and [`call`] plans and runs.

mod arguments;
mod call;
#[cfg(groups)]
mod group;
mod runtime;

#[allow(non_snake_case, reason = "the exported names are C's")]
mod exports {
    use opwright_abi::{Launch, Opaque, Status};

    use crate::arguments::{Arguments, Slot};
    use crate::call::{self, TensorSpec};

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
