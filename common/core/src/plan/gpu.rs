//! Planning for a GPU, and running such a plan.

use super::Plan;
use super::checks::{lacking, planned};
use super::staging::Place;
use crate::attempt::Attempt;
use crate::definition::Definition;
use crate::ensure;
use crate::error::Result;
use crate::gpu::{Gpu, Launcher, Queue};
use crate::layout::Layout;
use crate::tiling::Tiling;
use crate::value::Value;
use crate::view::{View, ViewMut};

pub(super) fn tile(
    definition: &Definition,
    args: &[Value<Layout>],
    outputs: &[Layout],
    gpu: &Gpu,
) -> Result<Box<dyn Tiling>> {
    let (tile, _) = definition.steps.cuda.ok_or_else(|| lacking("GPU kernel", gpu.device))?;
    tile(args, outputs, gpu)
}

impl Plan {
    /// Puts a call on a GPU's queue, and returns without waiting or allocating, so a graph can capture it.
    /// `workspace` is dense bytes on that device.
    ///
    /// A bad index inside a tensor is found later, by the kernel, which turns what depends on it to NaN. The next
    /// call on the same stream, or the next wait for it, then returns its error.
    ///
    /// # Safety
    /// The memory of all the views must stay valid, and free of other writers, until the work is done.
    pub unsafe fn enqueue(
        &self,
        queue: &dyn Queue,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: ViewMut,
    ) -> Result<()> {
        let (gpu, device) = (queue.gpu(), self.hardware.device());
        let mut run = || {
            ensure!(self.hardware.gpu == Some(gpu), Value, "queue", planned(&device), gpu.device);
            let workspace = self.check_on_device(args, outputs, &workspace)?;
            let report_address = queue.report_address()?.expose_provenance() as u64;
            let launcher = Launcher { queue, definition: self.definition, workspace, report_address };
            self.execute(args, outputs, Place::Gpu(launcher))
        };
        Attempt::call(args).run(|| {
            queue.take_fault()?;
            run().map_err(|error| error.in_operator(self.definition.name))
        })
    }

    pub(super) fn call_gpu_kernel(
        &self,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        launcher: &Launcher,
    ) -> Result<()> {
        let (_, kernel) =
            self.definition.steps.cuda.expect("a plan for a GPU is of an operator that has a kernel");
        let workspace = launcher.workspace.wrapping_add(self.kernel_workspace.bytes().start);
        kernel(args, outputs, &*self.tiling, &Launcher { workspace, ..*launcher })
    }
}
