//! From the name of an `HcclComm` to a group.

use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

use opwright::{Error, ErrorKind, Group, Param, Result, Value};
use opwright_abi::{Roster, Services};

/// HCCL has no argument for it. A rank that has been destroyed is noticed at once, whatever this is.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Each rank, until its handle is destroyed.
type Ranks = Result<Vec<Option<Group>>>;
type Lent = Option<Result<Group>>;

static ROSTER: Roster = Roster { create, lend, leave, release };

/// # Safety
/// `name` must be null or a C string.
pub(crate) unsafe fn find<T>(param: &Param, name: *const c_char, services: &Services) -> Result<Value<T>> {
    const EXPECTED: &str = "what HcclGetCommName gives for a live communicator";
    if name.is_null() {
        return param
            .default_value()
            .map_err(|_| Error::new(ErrorKind::Missing, param.name, EXPECTED, "null"));
    }
    let mut lent: Lent = None;
    // SAFETY: the caller promises the string, and `lend` takes a `Lent`.
    let text = unsafe {
        (services.communicator)(name, &ROSTER, (&raw mut lent).cast());
        CStr::from_ptr(name)
    };
    match lent {
        Some(group) => Ok(Value::Handle((&group?).into())),
        // An optional group may go unused, and then has any name. The operator knows whether it needs one.
        None => param
            .default_value()
            .map_err(|_| Error::new(ErrorKind::Value, param.name, EXPECTED, format!("{text:?}"))),
    }
}

extern "C" fn create(ranks: usize) -> *mut c_void {
    let ranks: Ranks = Group::in_process(ranks, TIMEOUT).map(|ranks| ranks.into_iter().map(Some).collect());
    Box::into_raw(Box::new(ranks)).cast()
}

unsafe extern "C" fn lend(state: *mut c_void, rank: usize, to: *mut c_void) {
    // SAFETY: the runtime passes back what `create` made and what `find` gave it, one call at a time.
    let (ranks, to) = unsafe { (&*state.cast::<Ranks>(), &mut *to.cast::<Lent>()) };
    *to = ranks.as_ref().map(|ranks| ranks[rank].clone()).map_err(Error::clone).transpose();
}

unsafe extern "C" fn leave(state: *mut c_void, rank: usize) {
    // SAFETY: the runtime passes back what `create` made, one call at a time.
    if let Ok(ranks) = unsafe { &mut *state.cast::<Ranks>() } {
        ranks[rank] = None;
    }
}

unsafe extern "C" fn release(state: *mut c_void) {
    // SAFETY: the runtime passes back what `create` made, once.
    drop(unsafe { Box::from_raw(state.cast::<Ranks>()) });
}
