//! Accelerators: finding them, compiling for them, and running plans on them. NPUs are in [`ascend`], and
//! the rest of this crate is for GPUs.
//!
//! Operators see only [`opwright_core::gpu::Queue`]. [`Stream`] is that trait over a vendor's runtime,
//! which the feature `cuda` links in. The driver, cuBLASLt and NCCL are loaded when first needed, so the same
//! program runs on a machine with none of them, and [`Runtime::linked`] then says what is missing.
//!
//! ```no_run
//! use opwright_core::Tensor;
//! use opwright_device::Stream;
//!
//! let stream = Stream::new(0)?;
//! let on_gpu = stream.upload(Tensor::from_slice(&[1.0f32, 2.0], &[2])?.view())?;
//! assert_eq!(stream.download(on_gpu.view())?.as_slice::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

pub mod ascend;
mod blas;
mod channel;
mod copies;
mod memory;
#[path = "cuda/params.rs"]
mod params;
mod reports;
mod runtime;
mod stream;
#[cfg(feature = "toolchain")]
pub mod toolchain;

pub use channel::{Channel, ChannelId, Parcel};
pub use memory::DeviceTensor;
pub use runtime::{Card, Runtime};
pub use stream::Stream;
