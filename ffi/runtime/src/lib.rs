//! `libopwright_runtime.so`: the C functions of `include/`, and all that a process has once.
//!
//! The headers are the documentation. Every function here trusts what they ask of its caller: that a
//! pointer is null or valid, and that a handle came from this library and has not been destroyed.
//!
//! ```c
//! float data[] = {1, 2};
//! int64_t shape[] = {2};
//! aclTensor* x = aclCreateTensor(shape, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, data);
//! if (!x) puts(aclGetRecentErrMsg());
//! aclDestroyTensor(x);
//! ```

#![allow(non_snake_case, reason = "the exported names are C's")]

mod arrays;
mod devices;
mod errors;
mod executor;
mod gpu;
mod handles;
mod hccl;
mod memory;
mod numbers;
mod rebinding;
mod streams;
mod tensor;

use opwright_abi::{Opaque, Services, Status};

static SERVICES: Services = Services {
    version: opwright_abi::VERSION,
    report: errors::report_text,
    tensor: tensor::describe,
    tensor_list: arrays::lend,
    int_array: arrays::lend,
    scalar: arrays::scalar,
    communicator: hccl::lend,
    create_executor: executor::create,
    launch: executor::launch,
    threads,
    parallel,
    gpu: gpu::current,
    hand_over: executor::hand_over,
};

/// The operator library's one way in. It is no part of the public interface.
#[unsafe(no_mangle)]
extern "C" fn owrtServices() -> &'static Services {
    &SERVICES
}

extern "C" fn threads(threads: &mut usize) -> Status {
    errors::status("opwright", || {
        *threads = opwright_pool::context()?.executor().threads();
        Ok(())
    })
}

/// # Safety
/// `worker(state)` must be safe to call on several threads at once.
unsafe extern "C" fn parallel(workers: usize, worker: unsafe extern "C" fn(Opaque), state: Opaque) {
    let state = state.expose_provenance();
    // SAFETY: the caller promises it.
    let work = || unsafe { worker(std::ptr::with_exposed_provenance(state)) };
    match opwright_pool::context() {
        Ok(context) => context.executor().run(workers, &work),
        Err(_) => work(),
    }
}
