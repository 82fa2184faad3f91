//! Planning a call, and running a plan.

mod on_npu;

use std::fmt;

use opwright_simd::CACHE_LINE;

use crate::context::Context;
use crate::definition::{Definition, Kind, Output};
use crate::dtype::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Launcher, Queue};
use crate::layout::Layout;
use crate::staging::{Place, Stage};
use crate::tensor::Tensor;
use crate::tiling::{Hardware, Phase, Tiling};
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::{Arena, Region, Workspace, WorkspaceLayout};
use crate::{ensure, overlap};

/// The most parameters, and the most outputs, of one operator. Running keeps them on the stack.
const MAX_OPERANDS: usize = 64;

/// The typed arguments of one call, as [`operator!`](crate::operator) declares them.
pub trait Call<'a> {
    /// The operator.
    fn definition(&self) -> &'static Definition;

    /// Lends the arguments to `with`, one for each parameter.
    #[doc(hidden)]
    fn with_values<R>(self, with: impl FnOnce(&[Value<View<'a>>]) -> R) -> R;
}

/// A checked and tiled call. It holds no addresses and no tensor contents, so it can run any number
/// of times, from any thread, on tensors with the layouts that it was made for.
pub struct Plan {
    definition: &'static Definition,
    hardware: Hardware,
    args: Vec<Value<Layout>>,
    outputs: Vec<Layout>,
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
        Self::build(definition, args, outputs, hardware).map_err(|error| error.in_operator(definition.name))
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

    fn build(
        definition: &'static Definition,
        args: Vec<Value<Layout>>,
        given: Option<&[Layout]>,
        hardware: &Hardware,
    ) -> Result<Self> {
        let device = hardware.device();
        for (param, value) in definition.params.iter().zip(&args) {
            value.tensors().iter().try_for_each(|tensor| check_device(param.name, tensor, device))?;
        }
        let mut outputs = definition.infer(&args)?;
        outputs.iter_mut().for_each(|output| *output = output.on(device));
        if let Some(given) = given {
            ensure!(given.len() == outputs.len(), Type, "outputs", outputs.len(), given.len());
            for ((output, inferred), given) in definition.outputs_for(&args).zip(&outputs).zip(given) {
                check_device(output.name, given, device)?;
                ensure!(given.dtype() == inferred.dtype(), Type, output.name, inferred, given);
                ensure!(given.dense() == *inferred, Shape, output.name, inferred, format!("{given:?}"));
                ensure!(
                    !output.dense || given.is_dense(),
                    Shape,
                    output.name,
                    "dense memory",
                    format!("{given:?}")
                );
                let apart = !overlap::with_itself(given);
                ensure!(
                    apart,
                    Overlap,
                    output.name,
                    "strides that keep the elements apart",
                    format!("{given:?}")
                );
            }
            outputs.copy_from_slice(given);
        }

        let mut workspace = WorkspaceLayout::default();
        let (mut staged_args, mut staged_outputs) = (Vec::new(), Vec::new());
        for (index, (param, value)) in definition.params.iter().zip(&args).enumerate() {
            if let Value::Tensor(layout) = value
                && !layout.has_dense_rows()
                && param.kind.accepts().is_some_and(|accepts| !accepts.any_strides || hardware.npu.is_some())
            {
                staged_args.push(Stage::new(index, layout, hardware, &mut workspace)?);
            }
        }
        for (index, layout) in outputs.iter().enumerate().filter(|(_, layout)| !layout.has_dense_rows()) {
            staged_outputs.push(Stage::new(index, layout, hardware, &mut workspace)?);
        }
        let tile = |args: &[Value<Layout>], outputs: &[Layout]| match (&hardware.gpu, definition.steps.cuda) {
            _ if hardware.npu.is_some() => on_npu::tile(definition, args, outputs, hardware),
            (None, _) => (definition.steps.tile)(args, outputs, hardware),
            (Some(gpu), Some((tile, _))) => tile(args, outputs, gpu),
            (Some(_), None) => {
                let expected = "tensors on the cpu, as this operator has no GPU kernel";
                Err(Error::new(ErrorKind::Unsupported, "device", expected, device))
            }
        };
        let tiling = if staged_args.is_empty() && staged_outputs.is_empty() {
            tile(&args, &outputs)?
        } else {
            let (mut args, mut outputs) = (args.clone(), outputs.clone());
            staged_args.iter().for_each(|stage| args[stage.index] = Value::Tensor(stage.layout));
            staged_outputs.iter().for_each(|stage| outputs[stage.index] = stage.layout);
            tile(&args, &outputs)?
        };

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
            staged_args,
            staged_outputs,
            tiling,
            kernel_workspace,
            workspace_size,
        })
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
                .map_err(|error| error.of_argument(output.name).in_operator(self.definition.name))
        };
        self.definition.outputs_for(&self.args).zip(&self.outputs).map(allocate).collect()
    }

    /// Runs a typed call. It allocates nothing, and after an error the outputs are as they were.
    pub fn run<'a, const N: usize>(
        &self,
        context: &Context,
        call: impl Call<'a>,
        mut outputs: [ViewMut; N],
        workspace: &mut [u8],
    ) -> Result<()> {
        let (planned, given) = (self.definition, call.definition());
        ensure!(
            std::ptr::eq(planned, given),
            Type,
            "call",
            format!("one of {planned:?}"),
            format!("one of {given:?}")
        );
        call.with_values(|args| self.run_values(context, args, &mut outputs, workspace))
    }

    /// As [`Plan::run`], with one value for each parameter.
    pub fn run_values(
        &self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut [u8],
    ) -> Result<()> {
        let mut run = || {
            let (isa, device) = (context.token().isa(), self.hardware.device());
            ensure!(
                device == Device::Cpu,
                Value,
                "context",
                planned(&format!("a queue of {device}")),
                "the cpu"
            );
            ensure!(isa == self.hardware.isa, Value, "context", planned(&self.hardware.isa), isa);
            self.check_layouts(args, outputs, workspace.len())?;
            self.check_overlap(
                args,
                outputs,
                View::new(&workspace[..self.workspace_size], &[self.workspace_size])?,
            )?;
            self.execute(args, outputs, Place::Cpu(context, Arena::new(workspace)))
        };
        run().map_err(|error| error.in_operator(self.definition.name))
    }

    /// Puts a call on a GPU's queue, and returns without waiting or allocating, so a graph can capture it.
    /// `workspace` is dense bytes on that device.
    ///
    /// A bad index inside a tensor is found later, by the kernel, which skips it. The next call on the
    /// device, or the next synchronisation, then returns its error.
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
        queue.take_fault()?;
        let mut run = || {
            let (gpu, device) = (queue.gpu(), self.hardware.device());
            ensure!(self.hardware.gpu == Some(gpu), Value, "queue", planned(&device), gpu.device);
            ensure!(workspace.is_dense(), Shape, "workspace", "dense memory", format!("{workspace:?}"));
            check_device("workspace", &workspace, device)?;
            self.check_layouts(args, outputs, workspace.bytes())?;
            self.check_alignment(args, outputs)?;
            self.check_overlap(args, outputs, workspace.view())?;
            let workspace = workspace.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE));
            self.execute(
                args,
                outputs,
                Place::Gpu(Launcher { queue, definition: self.definition, workspace }),
            )
        };
        run().map_err(|error| error.in_operator(self.definition.name))
    }

    /// An accelerator faults on an element that straddles its own size.
    fn check_alignment(&self, args: &[Value<View>], outputs: &[ViewMut]) -> Result<()> {
        let check = |name: &str, view: &View| {
            let (address, size) = (view.as_ptr(), view.dtype().size());
            let expected = || format!("an address on the device that is a multiple of {size}");
            let aligned = view.is_empty() || address.addr().is_multiple_of(size);
            ensure!(aligned, Unsupported, name, expected(), format!("{address:?}"));
            Ok(())
        };
        for (param, value) in self.definition.params.iter().zip(args) {
            value.tensors().iter().try_for_each(|view| check(param.name, view))?;
        }
        self.definition
            .outputs_for(args)
            .zip(outputs)
            .try_for_each(|(output, view)| check(output.name, &view.view()))
    }

    fn check_layouts(&self, args: &[Value<View>], outputs: &[ViewMut], workspace: usize) -> Result<()> {
        ensure!(args.len() == self.args.len(), Type, "arguments", self.args.len(), args.len());
        ensure!(outputs.len() == self.outputs.len(), Type, "outputs", self.outputs.len(), outputs.len());
        for ((param, expected), given) in self.definition.params.iter().zip(&self.args).zip(args) {
            let same = match (expected, given) {
                (Value::Tensor(layout), Value::Tensor(view)) => layout == view.layout(),
                (Value::Tensors(layouts), Value::Tensors(views)) => {
                    layouts.iter().eq(views.iter().map(View::layout))
                }
                (_, Value::Tensors(_)) => false,
                _ => *expected == given.map(|view| *view.layout()),
            };
            ensure!(same, Shape, param.name, planned(expected), given);
            let writable =
                !matches!(param.kind, Kind::Updated(_)) || given.tensors().iter().all(View::is_updated);
            ensure!(writable, Type, param.name, "a tensor that can be written", "one that is read-only");
        }
        for ((output, expected), given) in self.definition.outputs_for(args).zip(&self.outputs).zip(outputs) {
            ensure!(
                *expected == **given,
                Shape,
                output.name,
                planned(&format!("{expected:?}")),
                format!("{given:?}")
            );
        }
        let needed = self.workspace_size;
        ensure!(workspace >= needed, Memory, "workspace", format!("at least {needed} bytes"), workspace);
        Ok(())
    }

    /// Nothing that is written may share memory with anything else, unless the definition says so.
    fn check_overlap(&self, args: &[Value<View>], outputs: &[ViewMut], workspace: View) -> Result<()> {
        let inputs = || {
            let values = self.definition.params.iter().zip(args);
            values.flat_map(|(param, value)| value.tensors().iter().map(move |view| (param, view)))
        };
        let results = || self.definition.outputs_for(args).zip(outputs);
        let check = |name: &str, written: &View, may_replace: &[&str]| {
            let refusal = "memory of its own";
            for (param, input) in inputs().filter(|(_, input)| !std::ptr::eq(*input, written)) {
                let replaces = || {
                    may_replace.contains(&param.name)
                        && (input.as_ptr(), input.layout()) == (written.as_ptr(), written.layout())
                };
                let allowed = !overlap::between(written, input) || replaces();
                ensure!(allowed, Overlap, name, refusal, format!("some that overlaps {}", param.name));
            }
            for (other, view) in results().filter(|(other, _)| other.name != name) {
                let apart = !overlap::between(written, &view.view());
                ensure!(apart, Overlap, name, refusal, format!("some that overlaps {}", other.name));
            }
            Ok(())
        };
        results().try_for_each(|(output, view)| check(output.name, &view.view(), output.may_replace))?;
        let mut updated = inputs().filter(|(param, _)| matches!(param.kind, Kind::Updated(_)));
        let replaced = |kind: Kind| kind.accepts().map_or(&[][..], |accepts| accepts.may_replace);
        updated.try_for_each(|(param, view)| check(param.name, view, replaced(param.kind)))?;
        if workspace.is_empty() { Ok(()) } else { check("workspace", &workspace, &[]) }
    }

    fn execute(&self, args: &[Value<View>], outputs: &mut [ViewMut], mut place: Place) -> Result<()> {
        let effects = |kind| matches!(kind, Kind::Updated(_) | Kind::Handle(_));
        if outputs.iter().all(|output| output.is_empty())
            && !self.definition.params.iter().any(|p| effects(p.kind))
        {
            return Ok(());
        }
        if self.staged_args.is_empty() && self.staged_outputs.is_empty() {
            return self.call_kernel(args, outputs, &mut place);
        }
        self.execute_staged(args, outputs, place)
    }

    fn call_kernel(&self, args: &[Value<View>], outputs: &mut [ViewMut], place: &mut Place) -> Result<()> {
        let (steps, tiling) = (&self.definition.steps, &*self.tiling);
        match place {
            Place::Cpu(context, workspace) => {
                (steps.cpu)(args, outputs, tiling, context, Arena::new(workspace.take(self.kernel_workspace)))
            }
            Place::Gpu(launcher) => {
                let (_, kernel) = steps.cuda.expect("a plan for a GPU is of an operator that has a kernel");
                let workspace = launcher.workspace.wrapping_add(self.kernel_workspace.bytes().start);
                kernel(args, outputs, tiling, &Launcher { workspace, ..*launcher })
            }
            Place::Npu(launcher) => self.call_npu_kernel(args, outputs, launcher),
        }
    }

    #[cold]
    fn execute_staged(&self, args: &[Value<View>], outputs: &mut [ViewMut], mut place: Place) -> Result<()> {
        let is_updated = |stage: &Stage| matches!(self.definition.params[stage.index].kind, Kind::Updated(_));
        let mut seen: [Value<View>; MAX_OPERANDS] =
            std::array::from_fn(|i| args.get(i).cloned().unwrap_or(Value::Absent));
        for stage in &self.staged_args {
            let (mut copy, original) = (stage.take(&mut place)?, args[stage.index].tensors()[0]);
            stage.copy(&mut copy, original, &place)?;
            seen[stage.index] = Value::Tensor(if is_updated(stage) {
                // SAFETY: the copy is this call's own, and goes to its kernel alone.
                unsafe { copy.into_updated() }
            } else {
                View::from(copy).broadcast_to(original.shape())?
            });
        }

        let (count, mut given) = (outputs.len(), outputs.iter_mut());
        let unused = || ViewMut::new::<u8>(&mut [], &[0]).expect("no elements fit any slice");
        let mut written: [ViewMut; MAX_OPERANDS] =
            std::array::from_fn(|_| given.next().map_or_else(unused, ViewMut::reborrow));
        let mut displaced: [Option<ViewMut>; MAX_OPERANDS] = std::array::from_fn(|_| None);
        for stage in &self.staged_outputs {
            displaced[stage.index] =
                Some(std::mem::replace(&mut written[stage.index], stage.take(&mut place)?));
        }
        self.call_kernel(&seen[..args.len()], &mut written[..count], &mut place)?;

        for (stage, output) in self.staged_outputs.iter().zip(displaced.iter_mut().flatten()) {
            stage.copy(output, written[stage.index].view(), &place)?;
        }
        for stage in self.staged_args.iter().filter(|stage| is_updated(stage)) {
            // SAFETY: the kernel was given the copy, so this is the only access to the original.
            let mut original = unsafe { args[stage.index].tensors()[0].updated() };
            stage.copy(&mut original, seen[stage.index].tensors()[0], &place)?;
        }
        Ok(())
    }
}

fn planned(what: &dyn fmt::Display) -> String {
    format!("{what}, as planned")
}

/// Nothing is ever moved between devices.
fn check_device(name: &str, tensor: &Layout, device: Device) -> Result<()> {
    let own = tensor.device();
    ensure!(own == device, Unsupported, name, format!("a tensor on {device}"), format!("one on {own}"));
    Ok(())
}

impl Definition {
    /// Plans, allocates the outputs and a workspace, and runs.
    pub fn call(&'static self, context: &Context, args: &[Value<View>]) -> Result<Vec<Tensor>> {
        let plan = Plan::for_views(self, args, None, &context.hardware())?;
        let mut outputs = plan.allocate_outputs()?;
        let mut views: Vec<ViewMut> = outputs.iter_mut().map(Tensor::view_mut).collect();
        plan.run_values(context, args, &mut views, Workspace::new().fit(&plan)?)?;
        Ok(outputs)
    }

    /// Plans and runs into the caller's outputs, growing `workspace` if it has to.
    pub fn call_into(
        &'static self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut Workspace,
    ) -> Result<()> {
        let plan = Plan::for_views(self, args, Some(outputs), &context.hardware())?;
        plan.run_values(context, args, outputs, workspace.fit(&plan)?)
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
