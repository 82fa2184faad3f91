//! What operators know of an Ascend NPU: a description to plan for, and a queue to put kernels on.
//!
//! A `tiling` function adds its launches to a [`Schedule`], and the kernel's host side hands each to a
//! [`Launcher`]. Nothing here calls CANN: `opwright-device` implements [`Queue`].

mod launcher;
mod params;
mod schedule;
mod soc;
mod vector;

pub use launcher::{Launcher, Queue, reported};
pub use params::{BLOCK, Buffers, FRACTAL, LINE, MOST_CORES, Tiles};
pub(crate) use schedule::Scheduled;
pub use schedule::{Launch, Schedule, Temporary};
pub use soc::{Memory, Npu, Soc};
pub use vector::{Cut, REDUCTION_BYTES, VectorWork};

/// How far an operator has come on Ascend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It cannot be planned.
    None,
    /// It can be planned, and not run.
    Tiling,
    /// It has kernels.
    Kernels,
}
