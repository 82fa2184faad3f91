//! Planning for an NPU, and running such a plan.

use super::Plan;
use super::checks::{lacking, planned};
use super::staging::Place;
use crate::attempt::Attempt;
use crate::definition::Definition;
use crate::ensure;
use crate::error::Result;
use crate::layout::Layout;
use crate::npu::{Launch, Launcher, Npu, Queue, Schedule, Scheduled, Support};
use crate::tiling::Tiling;
use crate::value::Value;
use crate::view::{View, ViewMut};

pub(super) fn tile(
    definition: &Definition,
    args: &[Value<Layout>],
    outputs: &[Layout],
    npu: Npu,
) -> Result<Box<dyn Tiling>> {
    let (tile, _) = definition.steps.ascend.ok_or_else(|| lacking("Ascend tiling", npu.device))?;
    let mut schedule = Schedule::new(npu);
    let tiling = tile(args, outputs, &mut schedule)?;
    Ok(Box::new(Scheduled(schedule, tiling)))
}

impl Plan {
    /// The operator's launches, in order, if the plan is for an NPU.
    #[doc(hidden)]
    pub fn launches(&self) -> &[Launch] {
        Scheduled::of(&*self.tiling).map_or(&[], Scheduled::launches)
    }

    /// As [`Plan::enqueue`], on an NPU. A bad index poisons the results that depend on it, and is reported by
    /// this stream's next synchronisation.
    ///
    /// # Safety
    /// The memory of all the views must stay valid, and free of other writers, until the work is done.
    pub unsafe fn enqueue_on_npu(
        &self,
        queue: &dyn Queue,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: ViewMut,
    ) -> Result<()> {
        let mut run = || {
            let (npu, device, definition) = (queue.npu(), self.hardware.device(), self.definition);
            ensure!(self.hardware.npu == Some(npu), Value, "queue", planned(&device), npu);
            if definition.ascend_support() != Support::Kernels {
                return Err(lacking("Ascend kernel", device));
            }
            let workspace = self.check_on_device(args, outputs, &workspace)?;
            let report_address = queue.report_address()?;
            self.execute(args, outputs, Place::Npu(Launcher { queue, definition, workspace, report_address }))
        };
        Attempt::call(args).run(|| run().map_err(|error| error.in_operator(self.definition.name)))
    }

    pub(super) fn call_npu_kernel(
        &self,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        launcher: &Launcher,
    ) -> Result<()> {
        let (Some((_, Some(kernel))), Some(Scheduled(_, tiling))) =
            (self.definition.steps.ascend, Scheduled::of(&*self.tiling))
        else {
            unreachable!("only a plan for an NPU, of an operator with kernels, gets here")
        };
        let workspace = launcher.workspace.wrapping_add(self.kernel_workspace.bytes().start);
        kernel(args, outputs, &**tiling, &Launcher { workspace, ..*launcher })
    }
}
