//! A CPU model of the part of Ascend C that the kernels use. Each thread has an NPU of its own.
//!
//! It is also laid out as a [`TOOLKIT`], whose compiler builds the kernels for the model and whose runtime runs them.
//!
//! ```sh
//! scripts/test.sh ascend
//! ```

pub use bridge::*;

/// The model, laid out as a CANN toolkit.
pub const TOOLKIT: &str = env!("MODEL_TOOLKIT");

#[cxx::bridge]
mod bridge {
    /// A launch that has run.
    #[derive(Debug, PartialEq, Eq)]
    struct Launched {
        /// Its kernel.
        kernel: String,
        /// How many cores it ran on.
        cores: u32,
        /// What a core took of UB, L1, L0A, L0B and L0C.
        bytes: [u64; 5],
    }

    // SAFETY: these touch only the calling thread's device, and its memory only through checks.
    unsafe extern "C++" {
        include!("opwright-ascend-tests/model/bridge.h");

        /// Gives the thread a new NPU of this variant.
        fn install(variant: &str) -> Result<()>;
        /// The calls of the runtime and the launches since this was last called.
        fn take_calls() -> Vec<String>;
        /// Likewise, the launches that have run.
        fn take_launches() -> Vec<Launched>;
        /// The kind of the latest fault.
        fn last_fault() -> String;
        /// Runs the work of every stream, as a wait by the host program would.
        fn run_all_streams();
        /// Makes memory hold this byte before it is written, and not NaN.
        fn set_garbage(byte: u8);
        /// How many allocations have not been freed.
        fn allocations() -> usize;
    }
}
