//! Calls on torch's CUDA tensors: on its current stream, with memory from its allocator.

use std::path::PathBuf;
use std::ptr::without_provenance_mut;
use std::sync::OnceLock;

use opwright::cuda::{Runtime, Stream};
use opwright::{DType, Device, Error, ErrorKind, Layout, Plan, Value, View, ViewMut};
use pyo3::prelude::*;

use crate::error::Result;
use crate::tensor::{Library, Owner};

static EMULATOR: OnceLock<&'static Runtime> = OnceLock::new();

fn runtime() -> opwright::Result<&'static Runtime> {
    EMULATOR.get().map_or_else(Runtime::linked, |&emulator| Ok(emulator))
}

/// For the tests: takes the kernels from the emulator's library, in place of the linked runtime.
#[pyfunction]
#[pyo3(name = "_use_emulator")]
pub(crate) fn use_emulator(library: PathBuf) -> Result<()> {
    // SAFETY: the tests pass a library that was built from these sources, and give torch a runtime whose
    // device memory is host memory. As with `ctypes.CDLL`, whoever names a library answers for it.
    let emulator = unsafe { Runtime::load(&library) }?;
    EMULATOR.get_or_init(|| emulator);
    Ok(())
}

/// The stream that a call goes on, unless its first tensor is in host memory.
pub(crate) fn stream_of(args: &[Value<View>], inputs: &[Owner]) -> Result<Option<Stream>> {
    let Some(Device::Cuda(ordinal)) = args.iter().flat_map(Value::tensors).next().map(|view| view.device())
    else {
        return Ok(None);
    };
    // Another library's tensor may still be being written, on a stream that we know nothing of.
    let torch =
        inputs[0].torch.filter(|_| inputs.iter().all(|input| input.torch.is_some())).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "tensors", "torch's, for a call on a GPU", "another library's")
        })?;
    let card = runtime()?.card(ordinal)?;
    let raw = torch.current_stream(inputs[0].object.py(), ordinal)?;
    // SAFETY: torch never destroys its streams.
    Ok(Some(unsafe { Stream::from_raw(card, raw) }))
}

/// Queues the call. torch's allocator reuses memory only for later work on the stream, so neither the
/// workspace nor a tensor need be held until the device is done.
pub(crate) fn enqueue(
    plan: &Plan,
    stream: &Stream,
    args: &[Value<View>],
    outputs: &mut [ViewMut],
    first: &Owner,
) -> Result<()> {
    let (layout, mut owner) =
        (Layout::new(DType::U8, &[plan.workspace_size()])?.on(stream.card().gpu.device), Vec::new());
    // SAFETY: the memory is torch's, as above, or there is none.
    unsafe {
        let workspace = match layout.is_empty() {
            true => ViewMut::from_raw(std::ptr::null_mut(), layout)?,
            false => Library::of(first, layout.device())?.allocate(
                first.object.py(),
                &layout,
                "workspace",
                &mut owner,
            )?,
        };
        Ok(plan.enqueue(stream, args, outputs, workspace)?)
    }
}

/// How many GPUs can be used, and why none can, if none can.
#[pyfunction]
pub(crate) fn gpus() -> (usize, Option<String>) {
    if Runtime::BACKEND.is_none() && EMULATOR.get().is_none() {
        return (0, Some("this build has no GPU code".into()));
    }
    runtime().map_or_else(|error| (0, Some(error.to_string())), |runtime| (runtime.count(), None))
}

/// Raises the error of a bad index that a kernel has met on this GPU, or on one `cudaStream_t` of it.
#[pyfunction]
#[pyo3(signature = (ordinal, stream=None))]
pub(crate) fn raise_fault(ordinal: u16, stream: Option<usize>) -> Result<()> {
    let card = runtime()?.card(ordinal)?;
    match stream {
        Some(stream) => Ok(card.take_fault_of(without_provenance_mut(stream))?),
        None => Ok(card.take_fault()?),
    }
}
