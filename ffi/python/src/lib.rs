//! `opwright._native`: every operator of the registry, callable from Python.
//!
//! Nothing here names an operator. Arguments are read by their [`Kind`](opwright::Kind), tensors
//! cross by DLPack, and torch is only ever found at run time.
//!
//! The package's generated functions are what call it:
//!
//! ```python
//! import numpy, opwright
//!
//! x = numpy.ones((2, 8), numpy.float32)
//! y = opwright.rms_norm(x, x[0])
//! ```

mod argument;
mod array;
mod cuda;
mod dlpack;
mod error;
mod group;
mod guard;
mod interrupt;
mod nibbles;
mod operator;
mod plans;
mod program;
mod tensor;
mod torch;

use pyo3::prelude::*;

/// The instruction set in use, why it is not AMX if that was refused, and the size of the pool that serves
/// calls without torch tensors.
#[pyfunction]
fn hardware() -> error::Result<(String, Option<String>, usize)> {
    let hardware = opwright::context()?.hardware();
    let refusal = opwright::Token::amx_refusal().map(|refusal| refusal.to_string());
    Ok((hardware.isa.to_string(), refusal, hardware.threads))
}

/// What torch and NumPy call a dtype that is given in any of its spellings.
#[pyfunction]
fn long_dtype_name(name: &str) -> error::Result<&'static str> {
    Ok(name.parse::<opwright::DType>()?.long_name())
}

/// Returns freed memory to the system. glibc keeps it for the thread that allocated it.
#[pyfunction]
fn release_free_memory() {
    // SAFETY: it takes no pointer, and touches no memory that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Asks for huge pages behind a dense tensor that has not been written yet. Filling it then takes far fewer page faults.
#[pyfunction]
fn advise_huge_pages(tensor: Bound<PyAny>) -> error::Result<()> {
    let mut owners = Vec::new();
    // SAFETY: only its address and its size are read.
    let view = unsafe { tensor::borrow(tensor, "tensor", &mut owners) }?;
    opwright_core::advise_huge_pages(view.as_ptr().cast_mut(), view.bytes());
    Ok(())
}

/// Runs a subcommand that the bundle's program has too, and returns its exit status.
#[pyfunction]
fn command(python: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
    let own = [("generate", "Answer a prompt, or chat, with a GGUF file, a folder or a model of the hub")];
    python.detach(|| opwright_cli::main(arguments, &own))
}

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<PyModule>) -> PyResult<()> {
    opwright::Group::interrupt_waits_when(interrupt::run_signal_handlers);
    let operators = pyo3::types::PyDict::new(module.py());
    for definition in opwright::definitions() {
        operators.set_item(definition.name, operator::Operator(definition))?;
    }
    module.add("OPERATORS", operators)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<argument::Handle>()?;
    module.add_class::<array::Array>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<operator::Operator>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<program::Slot>()?;
    module.add_function(wrap_pyfunction!(advise_huge_pages, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(cuda::gpus, module)?)?;
    module.add_function(wrap_pyfunction!(cuda::raise_fault, module)?)?;
    module.add_function(wrap_pyfunction!(cuda::use_emulator, module)?)?;
    module.add_function(wrap_pyfunction!(group::call_collective, module)?)?;
    module.add_function(wrap_pyfunction!(guard::checks_pass, module)?)?;
    module.add_function(wrap_pyfunction!(hardware, module)?)?;
    module.add_function(wrap_pyfunction!(long_dtype_name, module)?)?;
    module.add_function(wrap_pyfunction!(nibbles::rewrite_nibbles, module)?)?;
    module.add_function(wrap_pyfunction!(program::set_invariant, module)?)?;
    module.add_function(wrap_pyfunction!(release_free_memory, module)?)?;
    module.add_function(wrap_pyfunction!(torch::attach_torch, module)?)
}
