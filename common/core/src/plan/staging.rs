//! Copies for the rare tensor whose rows are not dense.
//!
//! Kernels take any strides between rows, but load each row by vectors. A plan routes other tensors
//! through the workspace, which spares every kernel a second, gathering variant.

use crate::context::Context;
use crate::error::Result;
use crate::gpu::Launcher;
use crate::layout::{Layout, MAX_RANK};
use crate::npu;
use crate::tiling::{Hardware, Phase, Split, Work};
use crate::view::{View, ViewMut};
use crate::workspace::{Arena, Region, WorkspaceLayout};

/// Where a call runs, with its workspace.
pub(super) enum Place<'a> {
    Cpu(&'a Context<'a>, Arena<'a>),
    Gpu(Launcher<'a>),
    Npu(npu::Launcher<'a>),
}

/// The dense stand-in for one argument or output.
pub(super) struct Stage {
    /// Which argument or output it stands for.
    pub(super) index: usize,
    /// The tensor's shape without its repeats: a broadcast mask is copied once, not once a head.
    stored: Layout,
    /// What the kernel sees.
    pub(super) layout: Layout,
    region: Region<u8>,
    split: Split,
}

impl Stage {
    pub(super) fn new(
        index: usize,
        tensor: &Layout,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Result<Self> {
        let mut shape = [0; MAX_RANK];
        for (axis, (&extent, &stride)) in tensor.shape().iter().zip(tensor.strides()).enumerate() {
            shape[axis] = if stride == 0 && axis + 1 < tensor.rank() { 1 } else { extent };
        }
        let stored = Layout::new(tensor.dtype(), &shape[..tensor.rank()])?.on(tensor.device());
        Ok(Self {
            index,
            stored,
            layout: stored.broadcast_to(tensor.shape())?,
            region: workspace.reserve(&[stored.bytes()]),
            // Each strided element costs about as much as a vector.
            split: Split::even(stored.rows(), Work::bytes(stored.len().saturating_mul(32)), hardware),
        })
    }

    pub(super) fn take<'a>(&self, place: &mut Place<'a>) -> Result<ViewMut<'a>> {
        match place {
            Place::Cpu(_, workspace) => ViewMut::from_bytes(workspace.take(self.region), self.stored),
            Place::Gpu(launcher) => Ok(launcher.tensor(self.region, self.stored)),
            Place::Npu(launcher) => Ok(launcher.region(self.region, self.stored)),
        }
    }

    /// Copies into or out of the stand-in.
    pub(super) fn copy(&self, to: &mut ViewMut, mut from: View, place: &Place) -> Result<()> {
        for (axis, &extent) in self.stored.shape().iter().enumerate() {
            from = from.slice(axis, 0..extent)?;
        }
        assert!(to.dense() == from.dense());
        match place {
            Place::Cpu(context, _) => {
                // SAFETY: the dtypes and shapes are equal, `to` is borrowed exclusively, and ranges are disjoint.
                context.for_each(self.split, |rows| unsafe { to.copy_rows(&from, rows) })
            }
            // SAFETY: both are memory of the call, which outlives its work.
            Place::Gpu(launcher) => unsafe { launcher.queue.copy(to, &from) }?,
            // SAFETY: likewise.
            Place::Npu(launcher) => unsafe { launcher.queue.copy(to, &from) }?,
        }
        Ok(())
    }

    pub(super) fn phase(&self, name: &'static str) -> Phase {
        Phase::new(name, "strided_copy", self.split)
    }
}
