//! Planning: from the arguments' layouts to those of the outputs, a tiling and a workspace size.

use opwright_simd::CACHE_LINE;

use super::checks::check_device;
use super::empty::{self, Idle};
use super::staging::Stage;
use super::{Plan, gpu, npu};
use crate::definition::Definition;
use crate::dtype::Device;
use crate::error::Result;
use crate::layout::Layout;
use crate::param::{Accepts, Output};
use crate::tiling::{Hardware, Tiling};
use crate::value::Value;
use crate::workspace::WorkspaceLayout;
use crate::{ensure, overlap};

impl Plan {
    pub(super) fn build(
        definition: &'static Definition,
        args: Vec<Value<Layout>>,
        given: Option<&[Layout]>,
        hardware: &Hardware,
    ) -> Result<Self> {
        ensure!(
            hardware.gpu.is_none() || hardware.npu.is_none(),
            Value,
            "hardware",
            "a GPU or an NPU",
            "both"
        );
        let device = hardware.device();
        for (param, value) in definition.params.iter().zip(&args) {
            value.tensors().iter().try_for_each(|tensor| check_device(param.name, tensor, device))?;
        }
        let mut outputs = definition.infer(&args)?;
        outputs.iter_mut().for_each(|output| *output = output.on(device));
        if let Some(given) = given {
            ensure!(given.len() == outputs.len(), Type, "outputs", outputs.len(), given.len());
            for ((output, inferred), given) in definition.outputs_for(&args).zip(&outputs).zip(given) {
                check_output(output, inferred, given)?;
            }
            outputs.copy_from_slice(given);
        }

        let is_idle = empty::is_idle(definition, &args, &outputs)?;
        let is_given = |name: &&str| {
            definition
                .params
                .iter()
                .zip(&args)
                .any(|(param, value)| param.name == *name && *value != Value::Absent)
        };
        let takes_any_strides = |accepts: Accepts| match (hardware.gpu, hardware.npu) {
            (_, Some(_)) => false,
            (Some(_), _) => accepts.any_strides,
            _ => accepts.any_strides || accepts.picked_by.iter().any(is_given),
        };
        let mut workspace = WorkspaceLayout::default();
        let (mut staged_args, mut staged_outputs) = (Vec::new(), Vec::new());
        for (index, (param, value)) in definition.params.iter().zip(&args).enumerate() {
            if let Value::Tensor(layout) = value
                && !layout.has_dense_rows()
                && !param.is_placeholder([layout.shape()])
                && param.kind.accepts().is_some_and(|accepts| !takes_any_strides(accepts))
            {
                staged_args.push(Stage::new(index, layout, hardware, &mut workspace)?);
            }
        }
        for (index, layout) in outputs.iter().enumerate().filter(|(_, layout)| !layout.has_dense_rows()) {
            staged_outputs.push(Stage::new(index, layout, hardware, &mut workspace)?);
        }
        let tile = |args: &[Value<Layout>], outputs: &[Layout]| match (&hardware.gpu, hardware.npu) {
            (Some(gpu), _) => gpu::tile(definition, args, outputs, gpu),
            (_, Some(npu)) => npu::tile(definition, args, outputs, npu),
            _ => (definition.steps.tile)(args, outputs, hardware),
        };
        // The tiling of an entry point checks its arguments, and that of an accelerator what the device can do.
        let tiling_checks = definition.entry_point.is_some() || device != Device::Cpu;
        let mut tiling: Box<dyn Tiling> = if is_idle && !tiling_checks {
            Box::new(Idle)
        } else if staged_args.is_empty() && staged_outputs.is_empty() {
            tile(&args, &outputs)?
        } else {
            let (mut args, mut outputs) = (args.clone(), outputs.clone());
            staged_args.iter().for_each(|stage| args[stage.index] = Value::Tensor(stage.layout));
            staged_outputs.iter().for_each(|stage| outputs[stage.index] = stage.layout);
            tile(&args, &outputs)?
        };
        if is_idle {
            (tiling, workspace) = (Box::new(Idle), WorkspaceLayout::default());
            (staged_args, staged_outputs) = (Vec::new(), Vec::new());
        }

        let kernel_workspace = workspace.reserve(&[tiling.workspace()]);
        let size = workspace.size();
        ensure!(
            size < isize::MAX as usize - CACHE_LINE,
            Memory,
            "workspace",
            "a size that fits 63 bits",
            "more"
        );
        // The spare line lets the caller pass memory of any alignment.
        let workspace_size = if size == 0 { 0 } else { size + CACHE_LINE };
        let hardware = *hardware;
        Ok(Self {
            definition,
            hardware,
            args,
            outputs,
            is_idle,
            staged_args,
            staged_outputs,
            tiling,
            kernel_workspace,
            workspace_size,
        })
    }
}

/// The caller's layout for an output may differ from the inferred one only in its strides.
fn check_output(output: &Output, inferred: &Layout, given: &Layout) -> Result<()> {
    let (name, strided) = (output.name, || format!("{given:?}"));
    check_device(name, given, inferred.device())?;
    ensure!(given.dtype() == inferred.dtype(), Type, name, inferred, given);
    ensure!(given.dense() == *inferred, Shape, name, inferred, strided());
    ensure!(!output.dense || given.is_dense(), Shape, name, "dense memory", strided());
    ensure!(!overlap::with_itself(given), Overlap, name, "strides that keep the elements apart", strided());
    Ok(())
}
