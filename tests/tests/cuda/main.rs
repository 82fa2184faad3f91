//! The GPU kernels: in the emulator that `OPWRIGHT_EMULATOR` names, or else on the first GPU.

mod client;
mod conformance;
mod emulated;
mod experimental;
mod faults;
mod indices;
mod norms;
mod packed;
mod ranks;
mod recurrent;
mod sampling;
mod shapes;

use std::sync::LazyLock;

use opwright::cuda::{DeviceTensor, Runtime, Stream};
use opwright::{Call, DType, Draw, Plan, Result, Tensor, Value, View, check};

fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<&Runtime> = LazyLock::new(|| match std::env::var_os("OPWRIGHT_EMULATOR") {
        // SAFETY: the suite has just built it.
        Some(library) => unsafe { Runtime::load(library.as_ref()) }.unwrap(),
        None => Runtime::linked().unwrap(),
    });
    *RUNTIME
}

/// A stream of the first GPU, for the calling test alone.
fn gpu() -> Stream {
    Stream::on(runtime().card(0).unwrap()).unwrap()
}

/// Holds a call with tensors in host memory to its reference, in every placement.
#[track_caller]
fn conforms<'a>(call: impl Call<'a>) {
    let definition = call.definition();
    // SAFETY: the check only reads the views, and runs on copies.
    let checked = unsafe { call.with_values(|args| check::case_on_gpu(&gpu(), definition, args)) };
    if let Err(failure) = checked {
        panic!("{failure}");
    }
}

/// Copies a call's tensors to the GPU, runs it and copies the outputs back.
fn run<'a>(call: impl Call<'a>) -> Result<Vec<Tensor>> {
    run_on(&gpu(), call)
}

fn run_on<'a>(stream: &Stream, call: impl Call<'a>) -> Result<Vec<Tensor>> {
    let definition = call.definition();
    // SAFETY: the views go to this one call.
    unsafe { call.with_values(|args| stream.call_with_copies(definition, args)) }
}

/// Queues a call whose tensors are in host memory, and returns its outputs as the kernels leave them, with the error
/// of the wait that follows. Outputs start as zeros. After them come the arguments that are updated in place.
fn run_despite_error<'a>(stream: &Stream, call: impl Call<'a>) -> (Vec<Tensor>, Result<()>) {
    let definition = call.definition();
    let upload = |args: &[Value<View>]| -> Vec<_> {
        args.iter().map(|value| value.map(|view| stream.upload(*view).unwrap())).collect()
    };
    // SAFETY: the views are only read.
    let mut copies = unsafe { call.with_values(upload) };
    // SAFETY: the views go to this one call.
    let args = unsafe { definition.lend(&mut copies) };
    let plan = Plan::for_views(definition, &args, None, &stream.hardware()).unwrap();
    let zeros = |dtype, shape: &[usize]| stream.upload(Tensor::zeros(dtype, shape).unwrap().view()).unwrap();
    let mut outputs: Vec<_> = plan.outputs().iter().map(|out| zeros(out.dtype(), out.shape())).collect();
    let mut workspace = zeros(DType::U8, &[plan.workspace_size()]);
    let mut views: Vec<_> = outputs.iter_mut().map(DeviceTensor::view_mut).collect();
    // SAFETY: all the memory outlives the wait.
    let result =
        unsafe { plan.enqueue(stream, &args, &mut views, workspace.view_mut()) }.and(stream.synchronize());
    let updated = args.iter().flat_map(Value::tensors).copied().filter(View::is_updated);
    let results = outputs.iter().map(DeviceTensor::view).chain(updated);
    (results.map(|tensor| stream.download(tensor).unwrap()).collect(), result)
}

fn each_float(test: impl Fn(&mut Draw)) {
    DType::FLOATS.iter().for_each(|&dtype| test(&mut Draw::new(dtype, 7)));
}

fn is_emulated() -> bool {
    std::env::var_os("OPWRIGHT_EMULATOR").is_some()
}
