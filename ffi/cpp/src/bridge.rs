//! What crosses between C++ and Rust. It knows no operator: the generated headers drive a [`Call`].

use crate::call::{Call, begin};
use crate::error::last_error_kind;
use crate::program::{Program, abandon_recording, add_slot, begin_recording, finish_recording};
use crate::tensor::{Buffer, cast, make_view, reshape, slice, transpose, zeros};

pub(crate) use ffi::{ErrorKind, RawView, SlotKind};

#[cxx::bridge(namespace = "opwright::detail")]
mod ffi {
    /// A view whose layout has been checked.
    #[derive(Clone, Copy)]
    struct RawView {
        /// Of the element at index zero.
        address: usize,
        /// An `aclDataType`.
        dtype: i32,
        rank: usize,
        shape: [i64; 8],
        strides: [i64; 8],
    }

    /// What kind of thing went wrong.
    #[namespace = "opwright"]
    enum ErrorKind {
        Internal,
        Missing,
        Type,
        Shape,
        Value,
        Index,
        Overlap,
        Unsupported,
        Memory,
        Communication,
    }

    /// Which of a recorder's methods makes a slot.
    enum SlotKind {
        Input,
        Updated,
        Buffer,
    }

    extern "Rust" {
        fn last_error_kind() -> ErrorKind;

        fn make_view(address: usize, dtype: i32, shape: &[i64], strides: &[i64]) -> Result<RawView>;
        fn transpose(view: &RawView, first: usize, second: usize) -> Result<RawView>;
        fn reshape(view: &RawView, shape: &[i64]) -> Result<RawView>;
        fn slice(view: &RawView, axis: usize, begin: usize, end: usize) -> Result<RawView>;

        type Buffer;
        fn zeros(dtype: i32, shape: &[i64]) -> Result<Box<Buffer>>;
        unsafe fn cast(view: &RawView, dtype: i32) -> Result<Box<Buffer>>;
        fn view(self: &mut Buffer) -> RawView;

        type Call;
        fn begin(name: &str) -> Result<Box<Call>>;
        fn push_default(self: &mut Call) -> Result<()>;
        fn push_int(self: &mut Call, value: i64);
        fn push_ints(self: &mut Call, values: &[i64]);
        fn push_float(self: &mut Call, value: f64);
        fn push_bool(self: &mut Call, value: bool);
        fn push_choice(self: &mut Call, name: &[u8]) -> Result<()>;
        unsafe fn push_tensor(self: &mut Call, view: &RawView) -> Result<()>;
        unsafe fn push_tensors(self: &mut Call, views: &[RawView]) -> Result<()>;
        unsafe fn push_handle(self: &mut Call, address: usize) -> Result<()>;
        unsafe fn push_output(self: &mut Call, view: &RawView) -> Result<()>;
        fn run_into(self: &mut Call) -> Result<()>;
        fn run(self: &mut Call) -> Result<()>;
        fn take_output(self: &mut Call) -> Result<Box<Buffer>>;

        type Program;
        fn begin_recording(invariant: bool) -> Result<()>;
        fn abandon_recording();
        fn add_slot(kind: SlotKind, dtype: i32, shape: &[i64]) -> Result<RawView>;
        fn finish_recording(outputs: &[RawView]) -> Result<Box<Program>>;
        fn workspace_size(self: &Program) -> usize;
        unsafe fn run(
            self: &Program,
            inputs: &[RawView],
            updated: &[RawView],
            outputs: &[RawView],
            workspace: *mut u8,
            size: usize,
        ) -> Result<()>;
    }
}
