//! Putting off Ctrl-C and its like, so that an installer stops only where it can leave nothing behind.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

static ARRIVED: AtomicBool = AtomicBool::new(false);

extern "C" fn record(_: c_int) {
    ARRIVED.store(true, Ordering::Relaxed);
}

/// From now on, these signals are only recorded. One that is ignored, as under `nohup`, stays so.
pub fn defer() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
        unsafe {
            if libc::signal(signal, record as extern "C" fn(c_int) as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Whether one has come since [`defer`].
pub fn arrived() -> bool {
    ARRIVED.load(Ordering::Relaxed)
}
