//! Dense products by cuBLASLt, which is loaded at run time. The numbers are those of `cublasLt.h`.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};

use opwright_core::{DType, Result, View, ViewMut, ensure};

use crate::runtime::Raw;

type Set = unsafe extern "C" fn(Raw, c_int, *const c_void, usize) -> c_int;
type Destroy = unsafe extern "C" fn(Raw) -> c_int;
type Data = *const u8;

const COMPUTE_32F: c_int = 68;
const TRANSPOSE_A: c_int = 3;
const EPILOGUE: c_int = 7;
const EPILOGUE_BIAS: u32 = 4;
const BIAS_POINTER: c_int = 8;
const MOST_WORKSPACE: c_int = 1;
const REDUCTION_SCHEMES: c_int = 3;
/// Partial sums of a split K stay in `f32`, and are added in a fixed order. With a bias, K is not split,
/// as the library does not promise to add it before it rounds.
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
/// Those of B, C and D follow it.
const ALIGNMENT_OF_A: c_int = 5;
const WORKSPACE_ALIGNMENT: usize = 256;

/// A handle for one device, and the library's functions.
pub(crate) struct Blas {
    handle: usize,
    new_operation: unsafe extern "C" fn(*mut Raw, c_int, c_int) -> c_int,
    new_matrix: unsafe extern "C" fn(*mut Raw, c_int, u64, u64, i64) -> c_int,
    new_preference: unsafe extern "C" fn(*mut Raw) -> c_int,
    set_operation: Set,
    set_preference: Set,
    destroy: [Destroy; 3],
    choose:
        unsafe extern "C" fn(usize, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut [u64; 12], *mut c_int) -> c_int,
    #[allow(clippy::type_complexity, reason = "it is the library's")]
    run: unsafe extern "C" fn(
        usize,
        Raw,
        &f32,
        Data,
        Raw,
        Data,
        Raw,
        &f32,
        Data,
        Raw,
        Data,
        Raw,
        &[u64; 12],
        Data,
        usize,
        Raw,
    ) -> c_int,
}

/// A descriptor, which is null if the library would not make it.
struct Owned(Raw, Destroy);

impl Owned {
    fn new(destroy: Destroy, create: impl FnOnce(&mut Raw) -> c_int) -> Option<Self> {
        let mut raw = null_mut();
        (create(&mut raw) == 0).then(|| Self(raw, destroy))
    }

    unsafe fn set<T>(&self, set: Set, attribute: c_int, value: T) -> Option<()> {
        // SAFETY: the caller matches the function to the descriptor. The library checks the size.
        (unsafe { set(self.0, attribute, from_ref(&value).cast(), size_of::<T>()) } == 0).then_some(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is the function for this kind of descriptor.
        unsafe { (self.1)(self.0) };
    }
}

impl Blas {
    /// A library that the process has loaded, as torch does, is found wherever it lies.
    pub(crate) fn library() -> Option<&'static libloading::Library> {
        // SAFETY: its start-up is sound.
        let load = |name| unsafe { libloading::Library::new(name) }.ok();
        Some(Box::leak(Box::new(["libcublasLt.so.13", "libcublasLt.so.12"].into_iter().find_map(load)?)))
    }

    /// For the current device.
    pub(crate) fn open(library: &'static libloading::Library) -> Option<Self> {
        // SAFETY: the types are those of the library's header.
        unsafe {
            macro_rules! function {
                ($name:literal) => {
                    *library.get(concat!("cublasLt", $name)).ok()?
                };
            }
            let (create, mut handle): (unsafe extern "C" fn(&mut usize) -> c_int, _) =
                (function!("Create"), 0);
            (create(&mut handle) == 0).then_some(Self {
                handle,
                new_operation: function!("MatmulDescCreate"),
                new_matrix: function!("MatrixLayoutCreate"),
                new_preference: function!("MatmulPreferenceCreate"),
                set_operation: function!("MatmulDescSetAttribute"),
                set_preference: function!("MatmulPreferenceSetAttribute"),
                destroy: [
                    function!("MatmulDescDestroy"),
                    function!("MatrixLayoutDestroy"),
                    function!("MatmulPreferenceDestroy"),
                ],
                choose: function!("MatmulAlgoGetHeuristic"),
                run: function!("Matmul"),
            })
        }
    }

    /// See [`Queue::matmul`](opwright_core::gpu::Queue::matmul).
    pub(crate) unsafe fn matmul(
        &self,
        stream: Raw,
        [x, weight]: [&View; 2],
        bias: Option<&View>,
        out: &ViewMut,
        scratch: &ViewMut,
    ) -> Result<bool> {
        let skip = scratch.as_mut_ptr().align_offset(WORKSPACE_ALIGNMENT).min(scratch.len());
        let (scratch, room) = (scratch.as_mut_ptr().wrapping_add(skip), scratch.len() - skip);
        // The library's matrices run down columns, so it computes the transpose of the result.
        let transposed = !weight.has_dense_rows();
        let operands = [if transposed { weight.transpose(0, 1)? } else { *weight }, *x, out.view()];
        let Some((operation, [a, b, d], choice)) = self.describe(&operands, transposed, bias, room) else {
            return Ok(false);
        };
        let [weight, x, out] = operands.map(|view| view.as_ptr());
        // SAFETY: the descriptors are those of the views, whose memory the caller answers for.
        let status = unsafe {
            (self.run)(
                self.handle,
                operation.0,
                &1.0,
                weight,
                a.0,
                x,
                b.0,
                &0.0,
                out,
                d.0,
                out,
                d.0,
                &choice,
                scratch,
                room,
                stream,
            )
        };
        ensure!(status == 0, Device, "device", "a product by cuBLASLt", format!("its status {status}"));
        Ok(true)
    }

    /// The descriptors and the algorithm, unless the library has none for these operands.
    fn describe(
        &self,
        operands: &[View; 3],
        transposed: bool,
        bias: Option<&View>,
        room: usize,
    ) -> Option<(Owned, [Owned; 3], [u64; 12])> {
        let code = |dtype| match dtype {
            DType::F16 => 2,
            DType::Bf16 => 14,
            _ => 0,
        };
        let alignment = |view: &View| 1u32 << (view.as_ptr().addr() | 256).trailing_zeros();
        // SAFETY: these calls read and write only the descriptors and the values that they are given.
        unsafe {
            let operation =
                Owned::new(self.destroy[0], |raw| (self.new_operation)(raw, COMPUTE_32F, code(DType::F32)))?;
            operation.set(self.set_operation, TRANSPOSE_A, c_int::from(!transposed))?;
            if let Some(bias) = bias {
                (alignment(bias) >= 16).then_some(())?;
                operation.set(self.set_operation, EPILOGUE, EPILOGUE_BIAS)?;
                operation.set(self.set_operation, BIAS_POINTER, bias.as_ptr())?;
            }
            let [a, b, d] = operands.each_ref().map(|view| {
                let (width, rows, pitch) =
                    (view.width() as u64, view.rows() as u64, view.strides()[0] as i64);
                Owned::new(self.destroy[1], |raw| {
                    (self.new_matrix)(raw, code(view.dtype()), width, rows, pitch)
                })
            });
            let (a, b, d) = (a?, b?, d?);
            let preference = Owned::new(self.destroy[2], |raw| (self.new_preference)(raw))?;
            preference.set(self.set_preference, MOST_WORKSPACE, room)?;
            preference.set(
                self.set_preference,
                REDUCTION_SCHEMES,
                if bias.is_some() { 0 } else { REDUCE_IN_COMPUTE_TYPE },
            )?;
            for (attribute, operand) in (ALIGNMENT_OF_A..).zip([0, 1, 2, 2]) {
                preference.set(self.set_preference, attribute, alignment(&operands[operand]))?;
            }
            let (mut choice, mut found) = ([0; 12], 0);
            let status = (self.choose)(
                self.handle,
                operation.0,
                a.0,
                b.0,
                d.0,
                d.0,
                preference.0,
                1,
                &mut choice,
                &mut found,
            );
            (status == 0 && found == 1).then_some((operation, [a, b, d], choice))
        }
    }
}
