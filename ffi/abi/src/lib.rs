//! What `libopwright_runtime.so` and `libcust_opapi.so` agree on.
//!
//! Each library embeds its own copy of every Rust crate, so this one holds no state and exports
//! nothing. The runtime owns all that a process has once, and lends it as [`Services`].
//!
//! ```
//! use opwright_abi::{Failure, Status, catch, required};
//!
//! // The body of a C function. Neither a null pointer nor a panic gets past it.
//! let double = |number: Option<&i32>| catch(|| Ok(2 * required("number", number)?));
//! assert_eq!(double(Some(&21)).unwrap(), 42);
//! assert!(matches!(double(None), Err(Failure { status: Status::PARAM_NULLPTR, .. })));
//! ```

mod failure;

use std::ffi::{c_char, c_void};

use opwright_core::{DType, MAX_RANK};

pub use failure::{Failure, Status, catch, elements, required};

/// The file name, and soname, of the runtime library.
pub const RUNTIME_LIBRARY: &str = "libopwright_runtime.so";

/// A C handle whose contents only the runtime knows.
pub type Opaque = *const c_void;

/// Raise this whenever anything in this file changes. Two libraries work together only if their versions are equal.
///
/// It takes the place where the first release put the table's size, 96, so it must stay below that.
pub const VERSION: usize = 5;

/// The table that the runtime's `owrtServices` returns. Bundles of different versions can meet in one
/// process, where the first runtime loaded serves them all. Only the first two members are the same in all.
#[repr(C)]
pub struct Services {
    /// [`VERSION`] in the runtime that made it.
    pub version: usize,
    /// Adds UTF-8 text to the calling thread's pending errors.
    pub report: unsafe extern "C" fn(text: *const u8, len: usize),
    /// Reads an `aclTensor`.
    pub tensor: unsafe extern "C" fn(tensor: Opaque) -> Descriptor,
    /// Lends the members of an `aclTensorList`.
    pub tensor_list: unsafe extern "C" fn(list: Opaque, len: &mut u64) -> *const Opaque,
    /// Lends the values of an `aclIntArray`.
    pub int_array: unsafe extern "C" fn(array: Opaque, len: &mut u64) -> *const i64,
    /// Takes over a job, copies its bindings, and returns its `aclOpExecutor`.
    pub create_executor: unsafe extern "C" fn(job: Job, bindings: *const Binding, len: usize) -> Opaque,
    /// The second phase of the operator with this name.
    pub launch: unsafe extern "C" fn(operator: *const c_char, launch: Launch) -> Status,
    /// Stores the size of the pool.
    pub threads: extern "C" fn(threads: &mut usize) -> Status,
    /// `Executor::run` on the pool, with `worker(state)` as the worker.
    pub parallel: unsafe extern "C" fn(workers: usize, worker: unsafe extern "C" fn(Opaque), state: Opaque),
    /// Reads an `aclScalar`.
    pub scalar: unsafe extern "C" fn(scalar: Opaque) -> Scalar,
    /// Has `roster` store the caller's rank in the communicator with this name. It fails if there is none.
    pub communicator:
        unsafe extern "C" fn(name: *const c_char, roster: &'static Roster, to: *mut c_void) -> bool,
    /// Stores the calling thread's GPU, or -1 if every device is the host. Whenever the runtime has waited
    /// for a GPU's stream, it calls `faults` with it, to report a bad index that a kernel on it has met.
    pub gpu: extern "C" fn(ordinal: &mut i32, faults: extern "C" fn(GpuStream) -> Status) -> Status,
    /// Lends an `aclOpExecutor`'s job to `receive` instead of running it, and frees it unless it is repeatable.
    pub hand_over: unsafe extern "C" fn(executor: Opaque, receive: Receive, to: *mut c_void) -> Status,
}

/// Is lent a job, with the addresses that [`Job::run`] would be given. It reports its own errors, and does not unwind.
pub type Receive = unsafe extern "C" fn(job: &Job, addresses: *const usize, to: *mut c_void) -> Status;

/// A copy of what an `aclTensor` says. The runtime has checked that no number in it is negative.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Descriptor {
    /// Tells this `aclTensor` from every other, even one that later has its address. Never zero.
    pub serial: u64,
    /// The start of the buffer.
    pub data: *mut c_void,
    /// From there to the first element, in elements.
    pub offset: i64,
    /// How many of `dims` and `strides` count.
    pub rank: usize,
    /// The shape.
    pub dims: [i64; MAX_RANK],
    /// In elements.
    pub strides: [i64; MAX_RANK],
    /// An `aclDataType`.
    pub data_type: i32,
    /// An `aclFormat`.
    pub format: i32,
}

/// A copy of an `aclScalar`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scalar {
    /// An `aclDataType`.
    pub data_type: i32,
    /// The value, and then zeros.
    pub bytes: [u8; 16],
}

/// One tensor of a call, whose address the caller may change. They come in the order of the parameters.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Binding {
    /// All zeros for a parameter that was null, or an empty list.
    pub tensor: Descriptor,
    /// Its place in its list. Every parameter starts at zero.
    pub member: usize,
    /// Whether it counts among the inputs.
    pub input: bool,
    /// Whether it counts among the outputs.
    pub output: bool,
}

/// How an operator library keeps the ranks of one `HcclCommInitAll`. The runtime knows their names and
/// when they leave, and calls these one at a time.
#[repr(C)]
pub struct Roster {
    /// Makes the state of this many ranks.
    pub create: extern "C" fn(ranks: usize) -> *mut c_void,
    /// Stores one rank where the caller of [`Services::communicator`] asked for it.
    pub lend: unsafe extern "C" fn(state: *mut c_void, rank: usize, to: *mut c_void),
    /// Says that a rank's handle has been destroyed.
    pub leave: unsafe extern "C" fn(state: *mut c_void, rank: usize),
    /// Frees the state.
    pub release: unsafe extern "C" fn(state: *mut c_void),
}

/// A planned call. Its functions may be called from any thread, one at a time, and do not unwind.
#[repr(C)]
pub struct Job {
    /// The operator's name, which lives as long as the process.
    pub operator: *const c_char,
    /// An address in the operator library that made it, which alone knows its state.
    pub owner: Opaque,
    /// What the two functions work on.
    pub state: *mut c_void,
    /// The bytes of workspace that it needs.
    pub workspace_size: u64,
    /// Whether it waits for other ranks, which the same thread may have yet to start.
    pub deferred: bool,
    /// Runs it on an address for each [`Binding`] that has a tensor, and reports its own errors.
    pub run: unsafe extern "C" fn(
        state: *mut c_void,
        addresses: *const usize,
        workspace: *mut u8,
        stream: GpuStream,
    ) -> Status,
    /// For a collective: tells the other ranks, in UTF-8, why the runtime will not run it. `in_turn` is
    /// whether this comes exactly where the run would have, among the rank's calls.
    pub refuse: Option<unsafe extern "C" fn(state: *mut c_void, text: *const u8, len: usize, in_turn: bool)>,
    /// Frees the state.
    pub release: unsafe extern "C" fn(state: *mut c_void),
}

/// The stream that a job goes on, if it was planned for a GPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GpuStream {
    /// Its device.
    pub ordinal: u16,
    /// The `cudaStream_t`.
    pub raw: *mut c_void,
}

/// The arguments of every operator's second phase.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs, reason = "named as in C")]
pub struct Launch {
    pub workspace: *mut u8,
    pub workspace_size: u64,
    pub executor: Opaque,
    pub stream: Opaque,
}

/// Each `aclDataType` that operators compute on.
const DATA_TYPES: [(i32, DType); 9] = [
    (0, DType::F32),
    (1, DType::F16),
    (2, DType::I8),
    (3, DType::I32),
    (4, DType::U8),
    (6, DType::I16),
    (9, DType::I64),
    (12, DType::Bool),
    (27, DType::Bf16),
];

/// The type that an `aclDataType` stands for, if operators compute on it.
pub fn dtype(data_type: i32) -> Option<DType> {
    DATA_TYPES.iter().find(|(code, _)| *code == data_type).map(|&(_, dtype)| dtype)
}

/// The `aclDataType` of a type.
pub fn data_type(dtype: DType) -> i32 {
    DATA_TYPES.iter().find(|(_, other)| *other == dtype).expect("every dtype has a code").0
}
