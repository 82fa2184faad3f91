//! `HcclComm`: the names of ranks, and how long they last.
//!
//! What the ranks share is made by the operator library that first needs it, through its [`Roster`], as
//! only that library's own code can read it.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, Mutex};

use opwright_abi::{Failure, Opaque, Roster, Status};

use crate::devices::{self, DEVICES};
use crate::errors::status;
use crate::handles::{Handles, lock};

struct Group {
    /// The process that made it.
    process: u32,
    /// Whether each rank's handle has been destroyed.
    gone: Vec<bool>,
    /// One for each operator library that has used the group.
    states: Vec<(&'static Roster, *mut c_void)>,
}

// SAFETY: a roster's functions may be called from any thread.
unsafe impl Send for Group {}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: each state is its roster's, and this is its last use.
        self.states.iter().for_each(|&(roster, state)| unsafe { (roster.release)(state) });
    }
}

impl Group {
    /// Every process numbers its handles alike, so without the process a name from another would find a rank here.
    fn name_of(&self, handle: usize) -> String {
        format!("opwright_{}_rank_{handle}", self.process)
    }

    fn state_of(&mut self, roster: &'static Roster) -> *mut c_void {
        if let Some(&(_, state)) = self.states.iter().find(|(known, _)| std::ptr::eq(*known, roster)) {
            return state;
        }
        let state = (roster.create)(self.gone.len());
        // SAFETY: the state is the roster's, and has these ranks.
        (0..self.gone.len())
            .filter(|&rank| self.gone[rank])
            .for_each(|rank| unsafe { (roster.leave)(state, rank) });
        self.states.push((roster, state));
        state
    }
}

static RANKS: Handles<(Arc<Mutex<Group>>, usize)> = Handles::new();

/// # Safety
/// `name` must be a C string, and `to` what the roster's `lend` takes.
pub(crate) unsafe extern "C" fn lend(name: *const c_char, roster: &'static Roster, to: *mut c_void) -> bool {
    // SAFETY: the caller promises it.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let name = name.trim();
    let Some(handle) = name.rsplit('_').next().and_then(|number| number.parse().ok()) else { return false };
    let Some((group, rank)) = RANKS.get(std::ptr::without_provenance(handle)) else { return false };
    let mut group = lock(&group);
    if group.name_of(handle) != name {
        return false;
    }
    // SAFETY: the state is the roster's, the lock is held, and the caller promises `to`.
    unsafe { (roster.lend)(group.state_of(roster), rank, to) };
    true
}

fn unknown(handle: Opaque) -> Failure {
    match handle.is_null() {
        true => Failure::refusal(Status::HCCL_PTR, "comm", "a pointer", "null"),
        false => {
            Failure::refusal(Status::HCCL_PARA, "comm", "a live one", "one that was destroyed or never made")
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HcclCommInitAll(count: u32, devices: *const i32, handles: *mut Opaque) -> Status {
    status("HcclCommInitAll", || {
        Failure::unless_null(Status::HCCL_PTR, "devices", (!devices.is_null()).then_some(()))?;
        Failure::unless_null(Status::HCCL_PTR, "comms", (!handles.is_null()).then_some(()))?;
        if !(1..=DEVICES as u32).contains(&count) {
            return Err(Failure::refusal(Status::HCCL_PARA, "ndev", format!("1 to {DEVICES}"), count));
        }
        // SAFETY: the header asks for `count` of them.
        let devices = unsafe { std::slice::from_raw_parts(devices, count as usize) };
        for (rank, &device) in devices.iter().enumerate() {
            devices::check(Status::HCCL_PARA, "devices", device)?;
            if devices[..rank].contains(&device) {
                return Err(Failure::refusal(
                    Status::HCCL_PARA,
                    "devices",
                    "each once",
                    format!("{device} twice"),
                ));
            }
        }
        let group = Arc::new(Mutex::new(Group {
            process: std::process::id(),
            gone: vec![false; devices.len()],
            states: Vec::new(),
        }));
        // SAFETY: the header asks for room for `count` handles.
        (0..devices.len())
            .for_each(|rank| unsafe { handles.add(rank).write(RANKS.add((group.clone(), rank))) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HcclGetCommName(handle: Opaque, name: *mut u8) -> Status {
    status("HcclGetCommName", || {
        let (group, _) = RANKS.get(handle).ok_or_else(|| unknown(handle))?;
        Failure::unless_null(Status::HCCL_PTR, "name", (!name.is_null()).then_some(()))?;
        let text = lock(&group).name_of(handle.addr()) + "\0";
        // SAFETY: the header asks for 128 bytes, and each of the two numbers has at most 20 digits.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn HcclCommDestroy(handle: Opaque) -> Status {
    status("HcclCommDestroy", || {
        let (group, rank) = RANKS.remove(handle).ok_or_else(|| unknown(handle))?;
        let mut group = lock(&group);
        group.gone[rank] = true;
        // SAFETY: each state is its roster's, and the lock is held.
        group.states.iter().for_each(|&(roster, state)| unsafe { (roster.leave)(state, rank) });
        Ok(())
    })
}
