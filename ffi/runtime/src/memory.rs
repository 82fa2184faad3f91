//! Allocating, copying and filling. The memory of every device is the host's.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use opwright_abi::{Failure, Opaque, Status};
use opwright_core::advise_huge_pages;

use crate::errors::status;
use crate::handles::lock;
use crate::tensor::Out;
use crate::{devices, streams};

const ALIGNMENT: usize = 64;

/// Memory that has been given out.
struct Block {
    address: usize,
    layout: Layout,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `allocate` got this address with this layout.
        unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

/// By address, so that freeing anything else is an error.
static BLOCKS: Mutex<BTreeMap<usize, Block>> = Mutex::new(BTreeMap::new());

fn allocate(memory: Option<&mut Out<*mut u8>>, size: usize, huge: bool) -> Result<(), Failure> {
    let memory = devices::result("memory", memory)?.write(std::ptr::null_mut());
    if size == 0 {
        return Err(Failure::refusal(Status::INVALID_PARAM, "size", "1 or more", 0));
    }
    let refuse = || Failure::refusal(Status::RT_MEMORY_ALLOCATION, "size", "one that can be allocated", size);
    let layout = Layout::from_size_align(size, ALIGNMENT).map_err(|_| refuse())?;
    // SAFETY: the size is not zero.
    *memory = unsafe { alloc::alloc(layout) };
    if memory.is_null() {
        return Err(refuse());
    }
    if huge {
        advise_huge_pages(*memory, size);
    }
    lock(&BLOCKS).insert(memory.addr(), Block { address: memory.expose_provenance(), layout });
    Ok(())
}

/// Waiting for the busy streams could wait for this very thread, so each gets a share of the block to drop.
fn free(memory: Opaque) -> Result<(), Failure> {
    let unknown = || {
        let got = if memory.is_null() { "null" } else { "another address, or one that has been freed" };
        Failure::refusal(Status::INVALID_PARAM, "memory", "what aclrtMalloc or aclrtMallocHost gave", got)
    };
    let block = Arc::new(lock(&BLOCKS).remove(&memory.addr()).ok_or_else(unknown)?);
    streams::all().filter(|stream| stream.is_busy()).try_for_each(|stream| {
        let share = block.clone();
        stream.submit(false, move || {
            drop(share);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMalloc(memory: Option<&mut Out<*mut u8>>, size: usize, policy: i32) -> Status {
    const NORMAL_ONLY: [i32; 2] = [2, 5];
    status("aclrtMalloc", || allocate(memory, size, !NORMAL_ONLY.contains(&(policy & 0xff))))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMallocHost(memory: Option<&mut Out<*mut u8>>, size: usize) -> Status {
    status("aclrtMallocHost", || allocate(memory, size, false))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFree(memory: Opaque) -> Status {
    status("aclrtFree", || free(memory))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFreeHost(memory: Opaque) -> Status {
    status("aclrtFreeHost", || free(memory))
}

/// Checks `count` bytes at `start`, of which the caller says that there are `room`. An address within one
/// of our blocks is also held to that block's end.
fn check_range(argument: &str, start: Opaque, room: usize, count: usize) -> Result<(), Failure> {
    Failure::unless_null(Status::INVALID_PARAM, argument, (count == 0 || !start.is_null()).then_some(()))?;
    let end = lock(&BLOCKS)
        .range(..=start.addr())
        .next_back()
        .map(|(address, block)| address + block.layout.size());
    let room = end.filter(|&end| end > start.addr()).map_or(room, |end| room.min(end - start.addr()));
    if count > room {
        let expected = format!("at most the {room} bytes of {argument}");
        return Err(Failure::refusal(Status::INVALID_PARAM, "count", expected, count));
    }
    Ok(())
}

/// A copy that has been checked.
struct Transfer(*mut u8, *const u8, usize);

// SAFETY: whoever queues it keeps the memory until the stream has been waited for.
unsafe impl Send for Transfer {}

impl Transfer {
    fn new(to: *mut u8, room: usize, from: *const u8, count: usize, kind: i32) -> Result<Self, Failure> {
        if !(0..=7).contains(&kind) {
            return Err(Failure::refusal(Status::INVALID_PARAM, "kind", "an aclrtMemcpyKind", kind));
        }
        check_range("dst", to.cast(), room, count)?;
        check_range("src", from.cast(), usize::MAX, count)?;
        Ok(Self(to, from, count))
    }

    /// # Safety
    /// Both ranges must be valid memory.
    unsafe fn run(self) {
        // SAFETY: the caller promises it, and any pointer serves for no bytes.
        unsafe { self.0.copy_from(self.1, self.2) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtMemcpy(
    to: *mut u8,
    room: usize,
    from: *const u8,
    count: usize,
    kind: i32,
) -> Status {
    // SAFETY: the header asks for valid memory.
    status("aclrtMemcpy", || Transfer::new(to, room, from, count, kind).map(|copy| unsafe { copy.run() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtMemcpyAsync(
    to: *mut u8,
    room: usize,
    from: *const u8,
    count: usize,
    kind: i32,
    stream: Opaque,
) -> Status {
    status("aclrtMemcpyAsync", || {
        let copy = Transfer::new(to, room, from, count, kind)?;
        streams::find(stream, Status::RT_PARAM_INVALID)?.submit(false, move || {
            // SAFETY: the memory stays valid until the stream has been waited for.
            unsafe { copy.run() };
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtMemset(to: *mut u8, room: usize, value: i32, count: usize) -> Status {
    // SAFETY: the header asks for valid memory, and any pointer serves for no bytes.
    let fill = |()| unsafe { to.write_bytes(value as u8, count) };
    status("aclrtMemset", || check_range("dst", to.cast(), room, count).map(fill))
}
