//! The GPU kernels: in the emulator that `OPWRIGHT_EMULATOR` names, or else on the first GPU.

mod client;
mod conformance;
mod faults;
mod norms;
mod ranks;
mod shapes;

use std::sync::LazyLock;

use opwright::cuda::{Runtime, Stream};
use opwright::{Call, DType, Draw, Result, Tensor, check};

/// One for all tests, and one test at a time: a bad index is reported to the whole device.
fn gpu() -> std::sync::MutexGuard<'static, Stream> {
    static GPU: LazyLock<std::sync::Mutex<Stream>> = LazyLock::new(|| {
        let runtime = match std::env::var_os("OPWRIGHT_EMULATOR") {
            // SAFETY: the suite has just built it.
            Some(library) => unsafe { Runtime::load(library.as_ref()) },
            None => Runtime::linked(),
        };
        runtime.and_then(|runtime| Stream::on(runtime.card(0)?)).unwrap().into()
    });
    GPU.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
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
    let definition = call.definition();
    // SAFETY: the views go to this one call.
    unsafe { call.with_values(|args| gpu().call_with_copies(definition, args)) }
}

fn each_float(test: impl Fn(&mut Draw)) {
    DType::FLOATS.iter().for_each(|&dtype| test(&mut Draw::new(dtype, 7)));
}

fn is_emulated() -> bool {
    std::env::var_os("OPWRIGHT_EMULATOR").is_some()
}
