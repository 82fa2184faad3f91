//! Allocating, copying and filling. A device's memory is the host's, unless the device is a GPU.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use opwright_abi::{Failure, Opaque, Status};
use opwright_core::{DType, advise_huge_pages};
use opwright_device::{DeviceTensor, Stream};

use crate::errors::status;
use crate::handles::lock;
use crate::tensor::Out;
use crate::{devices, streams};

const ALIGNMENT: usize = 64;

/// Memory that has been given out.
struct Block {
    address: usize,
    layout: Layout,
    on_gpu: Option<DeviceTensor>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.on_gpu.is_none() {
            // SAFETY: `allocate` got this address with this layout.
            unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.address), self.layout) }
        }
    }
}

/// By address, so that freeing anything else is an error.
static BLOCKS: Mutex<BTreeMap<usize, Block>> = Mutex::new(BTreeMap::new());

fn allocate(
    memory: Option<&mut Out<*mut u8>>,
    size: usize,
    huge: bool,
    gpu: Option<&Stream>,
) -> Result<(), Failure> {
    let memory = devices::result("memory", memory)?.write(std::ptr::null_mut());
    if size == 0 {
        return Err(Failure::refusal(Status::INVALID_PARAM, "size", "1 or more", 0));
    }
    let refuse = || Failure::refusal(Status::RT_MEMORY_ALLOCATION, "size", "one that can be allocated", size);
    let layout = Layout::from_size_align(size, ALIGNMENT).map_err(|_| refuse())?;
    let bytes = opwright_core::Layout::new(DType::U8, &[size])?;
    let on_gpu = gpu.map(|gpu| gpu.allocate(&bytes)).transpose().map_err(|_| refuse())?;
    // SAFETY: the size is not zero.
    *memory = on_gpu
        .as_ref()
        .map_or_else(|| unsafe { alloc::alloc(layout) }, |tensor| tensor.view().as_ptr().cast_mut());
    if memory.is_null() {
        return Err(refuse());
    }
    if huge && on_gpu.is_none() {
        advise_huge_pages(*memory, size);
    }
    lock(&BLOCKS).insert(memory.addr(), Block { address: memory.expose_provenance(), layout, on_gpu });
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
    status("aclrtMalloc", || {
        allocate(
            memory,
            size,
            !NORMAL_ONLY.contains(&(policy & 0xff)),
            streams::default_of(devices::current()).gpu()?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMallocHost(memory: Option<&mut Out<*mut u8>>, size: usize) -> Status {
    status("aclrtMallocHost", || allocate(memory, size, false, None))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFree(memory: Opaque) -> Status {
    status("aclrtFree", || free(memory))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFreeHost(memory: Opaque) -> Status {
    status("aclrtFreeHost", || free(memory))
}

/// Looks at the block that holds an address, if one of ours does.
fn in_block<T>(address: Opaque, look: impl FnOnce(&Block) -> T) -> Option<T> {
    let blocks = lock(&BLOCKS);
    let (_, block) = blocks.range(..=address.addr()).next_back()?;
    (address.addr() - block.address < block.layout.size()).then(|| look(block))
}

/// Checks `count` bytes at `start`, of which the caller says that there are `room`. An address within one
/// of our blocks is also held to that block's end.
fn check_range(argument: &str, start: Opaque, room: usize, count: usize) -> Result<(), Failure> {
    Failure::unless_null(Status::INVALID_PARAM, argument, (count == 0 || !start.is_null()).then_some(()))?;
    let room =
        in_block(start, |block| room.min(block.address + block.layout.size() - start.addr())).unwrap_or(room);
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
    status("aclrtMemcpy", || {
        let (copy, default) =
            (Transfer::new(to, room, from, count, kind)?, streams::default_of(devices::current()));
        // SAFETY: the header asks for valid memory, and this waits for the copy.
        unsafe {
            match default.gpu()? {
                Some(gpu) => gpu.transfer(to, from, count).and(gpu.synchronize())?,
                None => copy.run(),
            }
        }
        Ok(())
    })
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
        let stream = streams::find(stream, Status::RT_PARAM_INVALID)?;
        if let Some(gpu) = stream.gpu()? {
            // SAFETY: the memory stays valid until the stream has been waited for.
            return Ok(unsafe { gpu.transfer(to, from, count) }?);
        }
        stream.submit(false, move || {
            // SAFETY: the memory stays valid until the stream has been waited for.
            unsafe { copy.run() };
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclrtMemset(to: *mut u8, room: usize, value: i32, count: usize) -> Status {
    status("aclrtMemset", || {
        check_range("dst", to.cast(), room, count)?;
        let default = streams::default_of(devices::current());
        // SAFETY: the header asks for valid memory, any pointer serves for no bytes, and this waits for the fill.
        unsafe {
            match default
                .gpu()?
                .filter(|_| in_block(to.cast(), |block| block.on_gpu.is_some()) != Some(false))
            {
                Some(gpu) => gpu.fill(to, value as u8, count).and(gpu.synchronize())?,
                None => to.write_bytes(value as u8, count),
            }
        }
        Ok(())
    })
}
