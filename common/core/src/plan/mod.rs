//! A checked and tiled call: how it is made, what a run is held to, and how it reaches each kind of device.

mod build;
mod checks;
mod cpu;
pub(crate) mod empty;
mod execute;
mod gpu;
mod npu;
mod staging;

use std::fmt;

pub use self::cpu::Call;
use self::staging::Stage;
use crate::attempt::Attempt;
use crate::definition::Definition;
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::param::Output;
use crate::tensor::Tensor;
use crate::tiling::{Hardware, Phase, Tiling};
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::Region;

/// A checked and tiled call. It holds no addresses and no tensor contents, so it can run any number
/// of times, from any thread, on tensors with the layouts that it was made for.
pub struct Plan {
    definition: &'static Definition,
    hardware: Hardware,
    args: Vec<Value<Layout>>,
    outputs: Vec<Layout>,
    /// Whether a run has nothing to do.
    is_idle: bool,
    staged_args: Vec<Stage>,
    staged_outputs: Vec<Stage>,
    tiling: Box<dyn Tiling>,
    kernel_workspace: Region<u8>,
    workspace_size: usize,
}

impl Plan {
    /// Plans a call with one value for each parameter. Outputs are dense unless their layouts are given.
    pub fn new(
        definition: &'static Definition,
        args: Vec<Value<Layout>>,
        outputs: Option<&[Layout]>,
        hardware: &Hardware,
    ) -> Result<Self> {
        let handles: Vec<_> =
            args.iter().filter(|value| matches!(value, Value::Handle(_))).cloned().collect();
        Attempt::preparation(&handles).run(|| {
            Self::build(definition, args, outputs, hardware)
                .map_err(|error| error.in_operator(definition.name))
        })
    }

    /// As [`Plan::new`], for the layouts of these views.
    pub fn for_views(
        definition: &'static Definition,
        args: &[Value<View>],
        outputs: Option<&[ViewMut]>,
        hardware: &Hardware,
    ) -> Result<Self> {
        let args = args.iter().map(|value| value.map(|view| *view.layout())).collect();
        let outputs: Option<Vec<Layout>> = outputs.map(|views| views.iter().map(|view| **view).collect());
        Self::new(definition, args, outputs.as_deref(), hardware)
    }

    /// The operator.
    pub fn definition(&self) -> &'static Definition {
        self.definition
    }

    /// What it was planned for.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The arguments, one for each parameter.
    pub fn args(&self) -> &[Value<Layout>] {
        &self.args
    }

    /// The layouts of the outputs.
    pub fn outputs(&self) -> &[Layout] {
        &self.outputs
    }

    /// Bytes of workspace that a run needs, with any alignment and any contents.
    pub fn workspace_size(&self) -> usize {
        self.workspace_size
    }

    /// The parallel loops of a run, in order.
    pub fn phases(&self) -> Vec<Phase> {
        let gathers = self.staged_args.iter().map(|stage| stage.phase("gather a strided input"));
        let scatters = self.staged_outputs.iter().map(|stage| stage.phase("scatter a strided output"));
        gathers.chain(self.tiling.phases()).chain(scatters).collect()
    }

    /// Allocates dense outputs.
    pub fn allocate_outputs(&self) -> Result<Vec<Tensor>> {
        let allocate = |(output, layout): (&Output, &Layout)| {
            Tensor::zeros(layout.dtype(), layout.shape())
                .map_err(|error| self.cannot_prepare(error.of_argument(output.name)))
        };
        self.definition.outputs_for(&self.args).zip(&self.outputs).map(allocate).collect()
    }

    /// Names the operator in an error that keeps this plan from running, and tells the other ranks.
    pub(crate) fn cannot_prepare(&self, error: Error) -> Error {
        let error = error.in_operator(self.definition.name);
        Attempt::preparation(&self.args).end(Some(&error));
        error
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, Hardware { isa, threads, gpu, npu, .. }) = (self.definition.name, self.hardware);
        match (gpu, npu) {
            (_, Some(npu)) => writeln!(f, "{name} on {npu}")?,
            (None, _) => writeln!(f, "{name} on {isa}, threads {threads}")?,
            (Some(gpu), _) => {
                writeln!(f, "{name} on {}, multiprocessors {}", gpu.device, gpu.multiprocessors)?
            }
        }
        for (param, value) in self.definition.params.iter().zip(&self.args) {
            writeln!(f, "  in   {}: {value}", param.name)?;
        }
        for (output, layout) in self.definition.outputs_for(&self.args).zip(&self.outputs) {
            writeln!(f, "  out  {}: {layout:?}", output.name)?;
        }
        self.phases().iter().try_for_each(|phase| writeln!(f, "  run  {phase}"))?;
        write!(f, "  workspace: {} bytes", self.workspace_size)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
