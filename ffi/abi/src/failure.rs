//! Statuses, and the checks that every C function starts with.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use opwright_core::{Error, ErrorKind};

/// An `aclnnStatus`, an `aclError` or an `HcclResult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub i32);

#[allow(missing_docs, reason = "named as in the headers")]
impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const PARAM_NULLPTR: Self = Self(161_001);
    pub const PARAM_INVALID: Self = Self(161_002);
    pub const RUNTIME_ERROR: Self = Self(361_001);
    pub const INNER: Self = Self(561_000);
    pub const INNER_NULLPTR: Self = Self(561_103);

    pub const INVALID_PARAM: Self = Self(100_000);
    pub const REPEAT_INITIALIZE: Self = Self(100_002);
    pub const RT_PARAM_INVALID: Self = Self(107_000);
    pub const RT_INVALID_DEVICEID: Self = Self(107_001);
    pub const RT_CONTEXT_NULL: Self = Self(107_002);
    pub const RT_MEMORY_ALLOCATION: Self = Self(207_001);
    pub const RT_STREAM_SYNC_TIMEOUT: Self = Self(507_046);

    pub const HCCL_PARA: Self = Self(1);
    pub const HCCL_PTR: Self = Self(2);
}

/// A status, and the text that `aclGetRecentErrMsg` will give for it.
#[derive(Clone, Debug)]
pub struct Failure {
    /// What the C function returns.
    pub status: Status,
    /// Empty if the other library has already reported it.
    pub message: String,
}

impl Failure {
    /// A failure with this text.
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// A failure that reads "`argument`: expected `expected`, got `got`".
    pub fn refusal(status: Status, argument: &str, expected: impl Display, got: impl Display) -> Self {
        Self::new(status, format!("{argument}: expected {expected}, got {got}"))
    }

    /// The value behind a pointer argument, or a failure with this status.
    pub fn unless_null<T>(status: Status, argument: &str, pointee: Option<T>) -> Result<T, Self> {
        pointee.ok_or_else(|| Self::refusal(status, argument, "a pointer", "null"))
    }

    /// Passes on the status of a call into the other library.
    pub fn check(status: Status) -> Result<(), Self> {
        if status == Status::SUCCESS { Ok(()) } else { Err(Self::new(status, "")) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Missing => Status::PARAM_NULLPTR,
            ErrorKind::Communication | ErrorKind::Device => Status::RUNTIME_ERROR,
            _ => Status::PARAM_INVALID,
        };
        Self::new(status, error)
    }
}

/// Runs the body of a C function, so that a panic is a failure and does not unwind into C.
pub fn catch<T>(body: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let message = format!("internal error in opwright: {}", text.unwrap_or("a panic"));
        Err(Failure::new(Status::INNER, message))
    })
}

/// The value behind a pointer argument, from `as_ref` or `as_mut`, or an error that names it.
pub fn required<T>(argument: &str, pointee: Option<T>) -> Result<T, Error> {
    pointee.ok_or_else(|| Error::new(ErrorKind::Missing, argument, "a pointer", "null"))
}

/// A C array, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, `first` must point to `len` values that last for `'a`.
pub unsafe fn elements<'a, T>(argument: &str, first: *const T, len: u64) -> Result<&'a [T], Error> {
    if len == 0 {
        return Ok(&[]);
    }
    required(argument, (!first.is_null()).then_some(()))?;
    let fits = len <= (isize::MAX as usize / size_of::<T>()) as u64;
    opwright_core::ensure!(fits, Value, argument, "a length that fits in memory", len);
    // SAFETY: the caller promises the values, and their size fits an `isize`.
    Ok(unsafe { std::slice::from_raw_parts(first, len as usize) })
}
