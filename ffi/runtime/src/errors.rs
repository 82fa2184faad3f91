//! Each thread's pending error text.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char};
use std::ptr;

use opwright_abi::{Failure, Status, catch};

/// Older messages are dropped, so that a caller who never reads them does not leak.
const MOST_PENDING: usize = 16;

#[derive(Default)]
struct Messages {
    /// Newest first.
    pending: VecDeque<String>,
    /// What `aclGetRecentErrMsg` returned last.
    lent: CString,
}

impl Messages {
    fn take(&mut self) -> String {
        Vec::from(std::mem::take(&mut self.pending)).join("\n")
    }
}

thread_local! {
    static MESSAGES: RefCell<Messages> = RefCell::default();
}

fn report(message: String) {
    // A thread that is exiting has lost its messages, and still gets the status.
    _ = MESSAGES.try_with(|messages| {
        let pending = &mut messages.borrow_mut().pending;
        pending.truncate(MOST_PENDING - 1);
        pending.push_front(message);
    });
}

/// # Safety
/// `text` must point to `len` bytes.
pub(crate) unsafe extern "C" fn report_text(text: *const u8, len: usize) {
    // SAFETY: the caller promises it.
    report(String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text, len) }).into_owned());
}

fn reported<T>(function: &str, body: impl FnOnce() -> Result<T, Failure>) -> Result<T, Status> {
    catch(body).map_err(|Failure { status, message }| {
        if !message.is_empty() {
            report(format!("{function}: {message}"));
        }
        status
    })
}

/// Runs the body of a C function that returns a status.
pub(crate) fn status(function: &str, body: impl FnOnce() -> Result<(), Failure>) -> Status {
    reported(function, body).err().unwrap_or(Status::SUCCESS)
}

/// Runs the body of a C function that returns a new handle, or null.
pub(crate) fn handle<T>(function: &str, body: impl FnOnce() -> Result<T, Failure>) -> Option<Box<T>> {
    reported(function, body).ok().map(Box::new)
}

/// Takes this thread's pending errors, for a failure that another thread will report.
pub(crate) fn take_pending() -> String {
    MESSAGES.with_borrow_mut(Messages::take)
}

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let take = |messages: &RefCell<Messages>| {
        let mut messages = messages.borrow_mut();
        if messages.pending.is_empty() {
            return ptr::null();
        }
        messages.lent = CString::new(messages.take().replace('\0', "\\0")).unwrap_or_default();
        messages.lent.as_ptr()
    };
    MESSAGES.try_with(take).unwrap_or(ptr::null())
}
