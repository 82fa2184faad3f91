//! Noticing a `fork`, after which only the thread that called it is left.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Starts counting.
pub(crate) fn watch() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handler only touches an atomic, which is allowed in the child of a fork.
    REGISTER.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(count_fork)) });
}

/// How many forks separate this process from the one that first called [`watch`].
pub(crate) fn count() -> usize {
    FORKS.load(Relaxed)
}

/// Whether this thread came through a fork, even one from before this library was loaded.
pub(crate) fn made_this_thread() -> bool {
    // SAFETY: neither call takes an argument.
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    is_main && (count() > 0 || process_flags().is_some_and(|flags| flags & libc::PF_FORKNOEXEC as u32 != 0))
}

/// The seventh field after the program's name, which is in brackets and may hold any bytes.
fn process_flags() -> Option<u32> {
    let stat = std::fs::read("/proc/self/stat").ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()
}
