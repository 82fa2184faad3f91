//! `aclTensor`: a description of memory that the caller owns.

use std::ffi::c_void;

use opwright_abi::{Descriptor, Failure, Opaque, Status, elements, required};
use opwright_core::{Error, ErrorKind, MAX_RANK, Result, ensure};

use crate::errors::{handle, status};
use crate::handles::fresh_number;

pub(crate) struct Tensor {
    pub(crate) descriptor: Descriptor,
    /// Kept for `aclGetStorageShape`. It takes no part in addressing.
    storage: Vec<i64>,
}

/// # Safety
/// `tensor` must be an `aclTensor`.
pub(crate) unsafe extern "C" fn describe(tensor: Opaque) -> Descriptor {
    // SAFETY: the caller promises it.
    unsafe { &*tensor.cast::<Tensor>() }.descriptor
}

/// # Safety
/// As for [`elements`].
unsafe fn extents<'a>(argument: &str, first: *const i64, len: u64) -> Result<&'a [i64]> {
    ensure!(len <= MAX_RANK as u64, Shape, argument, format!("at most {MAX_RANK} axes"), len);
    // SAFETY: the caller promises it.
    let values = unsafe { elements(argument, first, len) }?;
    ensure!(values.iter().all(|&x| x >= 0), Shape, argument, "no negative number", format!("{values:?}"));
    Ok(values)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclCreateTensor(
    view_dims: *const i64,
    rank: u64,
    data_type: i32,
    stride: *const i64,
    offset: i64,
    format: i32,
    storage_dims: *const i64,
    storage_rank: u64,
    data: *mut c_void,
) -> Option<Box<Tensor>> {
    handle("aclCreateTensor", || {
        // SAFETY: each array has the length that the header asks for.
        let (dims, strides, storage) = unsafe {
            (
                extents("viewDims", view_dims, rank)?,
                (!stride.is_null()).then(|| extents("stride", stride, rank)).transpose()?,
                extents("storageDims", storage_dims, if storage_dims.is_null() { 0 } else { storage_rank })?,
            )
        };
        let (serial, rank) = (fresh_number() as u64, dims.len());
        let mut descriptor =
            Descriptor { serial, data, offset, rank, data_type, format, ..Default::default() };
        set_axes(&mut descriptor, dims, strides)?;
        Ok(Tensor { descriptor, storage: storage.to_vec() })
    })
}

fn set_axes(descriptor: &mut Descriptor, dims: &[i64], strides: Option<&[i64]>) -> Result<()> {
    ensure!(descriptor.offset >= 0, Value, "offset", "0 or more", descriptor.offset);
    let too_large =
        || Error::new(ErrorKind::Shape, "viewDims", "a size that fits 63 bits", format!("{dims:?}"));
    let mut count = 1i64;
    for (axis, &extent) in dims.iter().enumerate().rev() {
        descriptor.dims[axis] = extent;
        descriptor.strides[axis] = strides.map_or(count, |strides| strides[axis]);
        count = count.checked_mul(extent.max(1)).ok_or_else(too_large)?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aclInitTensor(
    tensor: Option<&mut Tensor>,
    view_dims: *const i64,
    rank: u64,
    data_type: i32,
    stride: *const i64,
    offset: i64,
    format: i32,
    storage_dims: *const i64,
    storage_rank: u64,
    data: *mut c_void,
) -> Status {
    status("aclInitTensor", || {
        let tensor = required("tensor", tensor)?;
        // SAFETY: the header asks the same of both functions' callers.
        let new = unsafe {
            aclCreateTensor(
                view_dims,
                rank,
                data_type,
                stride,
                offset,
                format,
                storage_dims,
                storage_rank,
                data,
            )
        };
        let mut new = new.ok_or_else(|| Failure::new(Status::PARAM_INVALID, "the tensor is unchanged"))?;
        new.descriptor.serial = tensor.descriptor.serial;
        *tensor = *new;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclDestroyTensor(tensor: Option<Box<Tensor>>) -> Status {
    drop(tensor);
    Status::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn aclSetRawTensorAddr(tensor: Option<&mut Tensor>, data: *mut c_void) -> Status {
    status("aclSetRawTensorAddr", || {
        required("tensor", tensor)?.descriptor.data = data;
        Ok(())
    })
}

macro_rules! getters {
    ($($function:ident: $field:ident as $type:ty;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(tensor: Option<&Tensor>, value: Option<&mut Out<$type>>) -> Status {
            status(stringify!($function), || {
                required("the result", value)?.write(required("tensor", tensor)?.descriptor.$field);
                Ok(())
            })
        }
    )+};
}
getters! {
    aclGetViewOffset: offset as i64;
    aclGetFormat: format as i32;
    aclGetDataType: data_type as i32;
    aclGetRawTensorAddr: data as *mut c_void;
}

/// A variable that the caller has not had to initialise.
pub(crate) type Out<T> = std::mem::MaybeUninit<T>;

macro_rules! array_getters {
    ($($function:ident: |$tensor:ident| $values:expr;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(
            tensor: Option<&Tensor>,
            values: Option<&mut Out<*mut i64>>,
            count: Option<&mut Out<u64>>,
        ) -> Status {
            status(stringify!($function), || {
                let $tensor = required("tensor", tensor)?;
                give($values, required("values", values)?, required("count", count)?)
            })
        }
    )+};
}
array_getters! {
    aclGetViewShape: |tensor| &tensor.descriptor.dims[..tensor.descriptor.rank];
    aclGetViewStrides: |tensor| &tensor.descriptor.strides[..tensor.descriptor.rank];
    aclGetStorageShape: |tensor| &tensor.storage;
}

/// The copy is `malloc`'s, which both `free` and the standard `delete[]` return it to.
fn give(source: &[i64], values: &mut Out<*mut i64>, count: &mut Out<u64>) -> Result<(), Failure> {
    // SAFETY: `malloc` has no preconditions.
    let copy = unsafe { libc::malloc(size_of_val(source).max(1)) }.cast::<i64>();
    if copy.is_null() {
        return Err(Failure::new(Status::INNER, "out of memory"));
    }
    // SAFETY: the new block has room for `source`.
    unsafe { copy.copy_from_nonoverlapping(source.as_ptr(), source.len()) };
    values.write(copy);
    count.write(source.len() as u64);
    Ok(())
}
