//! The C interface, as a C program sees it. A handle is a word.

use std::ffi::c_char;

use opwright_abi::Status;
// A crate that nothing names is not linked.
use {cust_opapi as _, opwright_runtime as _};

/// An operator's two functions.
pub struct Entry {
    pub name: &'static str,
    /// Takes a word for each parameter of the first one, and asks of them what its header does.
    pub plan: unsafe fn(&[u64]) -> Status,
    pub run: unsafe extern "C" fn(workspace: *mut u8, size: u64, executor: u64, stream: u64) -> Status,
}

pub static ENTRIES: &[Entry] = include!(concat!(env!("OUT_DIR"), "/entries.rs"));

unsafe extern "C" {
    pub fn aclCreateTensor(
        dims: *const i64,
        rank: u64,
        data_type: i32,
        strides: *const i64,
        offset: i64,
        format: i32,
        storage_dims: *const i64,
        storage_rank: u64,
        data: *mut u8,
    ) -> u64;
    pub fn aclCreateTensorList(members: *const u64, len: u64) -> u64;
    pub fn aclCreateIntArray(values: *const i64, len: u64) -> u64;
    pub fn aclCreateScalar(value: *const u8, data_type: i32) -> u64;
    pub fn aclDestroyTensor(tensor: u64) -> Status;
    pub fn aclDestroyTensorList(list: u64) -> Status;
    pub fn aclDestroyIntArray(array: u64) -> Status;
    pub fn aclDestroyScalar(scalar: u64) -> Status;
    pub fn HcclCommInitAll(count: u32, devices: *const i32, comms: *mut u64) -> Status;
    pub fn HcclGetCommName(comm: u64, name: *mut u8) -> Status;
    pub fn HcclCommDestroy(comm: u64) -> Status;
    pub safe fn aclDataTypeSize(data_type: i32) -> usize;
    pub safe fn aclDestroyAclOpExecutor(executor: u64) -> Status;
    pub safe fn aclrtSynchronizeStream(stream: u64) -> Status;
    pub safe fn aclGetRecentErrMsg() -> *const c_char;
}
