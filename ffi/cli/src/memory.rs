//! Living within the memory that the process may have, and ending with an error, not an abort, when that runs out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Cursor, Write};

use anyhow::{Result, ensure};
use opwright::Executor;
use rustix::process::{Resource, getrlimit};

/// The stack that Rust gives a thread.
const STACK_BYTES: u64 = 2 << 20;

/// The system's allocator, but that the command exits with 1 where it would fail.
pub struct ExitOnFailure;

// SAFETY: each method is `System`'s, or does not return. None unwinds.
unsafe impl GlobalAlloc for ExitOnFailure {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise, and the memory came from `System`.
        or_exit(unsafe { System.realloc(memory, layout, size) }, size)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn or_exit(memory: *mut u8, size: usize) -> *mut u8 {
    if !memory.is_null() {
        return memory;
    }
    let mut message = Cursor::new([0; 200]);
    _ = write!(message, "error: out of memory: {size} more bytes cannot be allocated");
    _ = match limit() {
        Some(limit) => writeln!(message, " within the {} MiB that ulimit allows", limit >> 20),
        None => writeln!(message),
    };
    // SAFETY: that many bytes of the message are written. Neither call allocates or takes a lock.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.get_ref().as_ptr().cast(), message.position() as usize);
        libc::_exit(1)
    }
}

/// The lower of `ulimit -v` and `ulimit -d`, in bytes.
fn limit() -> Option<u64> {
    [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current).min()
}

/// Under a limit, starts the threads while there is room. One that finds too little as it starts aborts the process.
pub fn start_threads(executor: &dyn Executor) -> Result<()> {
    let Some(limit) = limit() else { return Ok(()) };
    let threads = executor.threads();
    let stacks = (threads as u64 - 1) * STACK_BYTES;
    ensure!(
        stacks <= limit / 2,
        "out of memory: the stacks of {threads} threads take {} of the {} MiB that ulimit allows; give --threads a lower number",
        stacks >> 20,
        limit >> 20
    );
    // Each thread would reserve 64 MiB for a heap of its own, though kernels allocate nothing.
    // SAFETY: it only sets a number in the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    executor.run(threads, &|| ());
    Ok(())
}
