//! Scalars and arrays, which own copies of their values, and lists, which own their members.

use opwright_abi::{Failure, Opaque, Scalar, Status, elements, required};
use opwright_core::{Error, ErrorKind};

use crate::errors::{handle, status};
use crate::numbers::aclDataTypeSize;
use crate::tensor::{Out, Tensor};

#[unsafe(no_mangle)]
unsafe extern "C" fn aclCreateScalar(value: *const u8, data_type: i32) -> Option<Box<Scalar>> {
    handle("aclCreateScalar", || {
        let size = aclDataTypeSize(data_type);
        if size == 0 {
            return Err(Error::new(ErrorKind::Type, "dataType", "a type of whole bytes", data_type).into());
        }
        let mut bytes = [0; 16];
        // SAFETY: `value` points to one value of its type.
        bytes[..size].copy_from_slice(unsafe { elements("value", value, size as u64) }?);
        Ok(Scalar { data_type, bytes })
    })
}

/// # Safety
/// `scalar` must be an `aclScalar`.
pub(crate) unsafe extern "C" fn scalar(scalar: Opaque) -> Scalar {
    // SAFETY: the caller promises it.
    unsafe { *scalar.cast() }
}

#[unsafe(no_mangle)]
extern "C" fn aclDestroyScalar(scalar: Option<Box<Scalar>>) -> Status {
    drop(scalar);
    Status::SUCCESS
}

/// # Safety
/// `array` must be an array or list of `T`.
pub(crate) unsafe extern "C" fn lend<T>(array: Opaque, len: &mut u64) -> *const T {
    // SAFETY: the caller promises it.
    let values = unsafe { &*array.cast::<Vec<T>>() };
    *len = values.len() as u64;
    values.as_ptr()
}

fn copy<T: Copy>(values: &[T]) -> Result<Vec<T>, Failure> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(values.len()).map_err(|error| Failure::new(Status::INNER, error))?;
    copy.extend_from_slice(values);
    Ok(copy)
}

macro_rules! arrays {
    ($($create:ident, $size:ident, $destroy:ident: $Element:ty $(, owning $Member:ty)?;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $create(values: *const $Element, len: u64) -> Option<Box<Vec<$Element>>> {
            // SAFETY: `values` has `len` elements.
            handle(stringify!($create), || copy(unsafe { elements("values", values, len) }?))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $size(array: Option<&Vec<$Element>>, size: Option<&mut Out<u64>>) -> Status {
            status(stringify!($size), || {
                required("size", size)?.write(required("array", array)?.len() as u64);
                Ok(())
            })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $destroy(array: Option<Box<Vec<$Element>>>) -> Status {
            // SAFETY: a list's members are live handles, which the caller gives up with it.
            $(unsafe { destroy_members::<$Member>(array.as_deref().cloned().unwrap_or_default()) };)?
            drop(array);
            Status::SUCCESS
        }
    )+};
}
arrays! {
    aclCreateIntArray, aclGetIntArraySize, aclDestroyIntArray: i64;
    aclCreateFloatArray, aclGetFloatArraySize, aclDestroyFloatArray: f32;
    aclCreateBoolArray, aclGetBoolArraySize, aclDestroyBoolArray: u8;
    aclCreateTensorList, aclGetTensorListSize, aclDestroyTensorList: Opaque, owning Tensor;
    aclCreateScalarList, aclGetScalarListSize, aclDestroyScalarList: Opaque, owning Scalar;
}

/// A member that is listed twice is destroyed once.
///
/// # Safety
/// Each member must be null or a live `Box<T>`.
unsafe fn destroy_members<T>(mut members: Vec<Opaque>) {
    members.sort_unstable();
    members.dedup();
    for member in members.into_iter().filter(|member| !member.is_null()) {
        // SAFETY: the caller promises it, and no member comes twice.
        drop(unsafe { Box::from_raw(member.cast_mut().cast::<T>()) });
    }
}
