//! The functions of `aclnnop/ow_group.h`. An `owGroup*` is a `Box<Handle>`.
//!
//! A group has no state outside itself, so it can live in this library and need not be the runtime's.
#![allow(non_snake_case, reason = "the exported names are C's")]

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;

use opwright::{Error, ErrorKind, Group, Handle, Result};
use opwright_abi::{Status, required};

use crate::runtime::status;

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn call(function: &'static str, body: impl FnOnce() -> Result<()>) -> Status {
    status(|_| Ok(body().map_err(|error| error.in_operator(function))?))
}

fn create(
    out: Out<Option<Box<Handle>>>,
    seconds: f64,
    join: impl FnOnce(Duration) -> Result<Group>,
) -> Result<()> {
    let out = required("group", out)?.write(None);
    *out = Some(Box::new((&join(Group::timeout_from_seconds(seconds)?)?).into()));
    Ok(())
}

fn count(argument: &str, value: i64) -> Result<usize> {
    value.try_into().map_err(|_| Error::new(ErrorKind::Value, argument, "0 or more", value))
}

fn get(group: Option<&Handle>, argument: &str, out: Out<i64>, field: fn(&Group) -> usize) -> Result<()> {
    let group = Group::from_handle(required("group", group)?)?;
    required(argument, out)?.write(field(&group) as i64);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn owGroupCreateLocal(
    name: *const c_char,
    rank: i64,
    world_size: i64,
    timeout: f64,
    group: Out<Option<Box<Handle>>>,
) -> Status {
    let join = |timeout| {
        // SAFETY: the header asks for a C string.
        let name = required("name", (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }))?;
        let name =
            name.to_str().map_err(|_| Error::new(ErrorKind::Value, "name", "UTF-8", format!("{name:?}")))?;
        Group::local(name, count("rank", rank)?, count("worldSize", world_size)?, timeout)
    };
    call("owGroupCreateLocal", || create(group, timeout, join))
}

#[unsafe(no_mangle)]
extern "C" fn owGroupCreateMpi(timeout: f64, group: Out<Option<Box<Handle>>>) -> Status {
    call("owGroupCreateMpi", || create(group, timeout, Group::mpi))
}

#[unsafe(no_mangle)]
extern "C" fn owGroupGetRank(group: Option<&Handle>, rank: Out<i64>) -> Status {
    call("owGroupGetRank", || get(group, "rank", rank, Group::rank))
}

#[unsafe(no_mangle)]
extern "C" fn owGroupGetWorldSize(group: Option<&Handle>, world_size: Out<i64>) -> Status {
    call("owGroupGetWorldSize", || get(group, "worldSize", world_size, Group::world_size))
}

#[unsafe(no_mangle)]
extern "C" fn owGroupDestroy(group: Option<Box<Handle>>) -> Status {
    call("owGroupDestroy", || {
        drop(group);
        Ok(())
    })
}
