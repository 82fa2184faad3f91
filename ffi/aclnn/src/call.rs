//! What each operator's functions do.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use opwright::cuda::Stream;
use opwright::{
    Attempt, DType, Definition, Device, Error, ErrorKind, Kind, Layout, MAX_RANK, Plan, Recorder, Result,
    Slot, Value, View, ViewMut,
};
use opwright_abi::{Binding, Failure, GpuStream, Job, Launch, Opaque, Services, Status, required};

use crate::arguments::{Arguments, Inputs};
use crate::foreign_program::output_slots;
use crate::operand::Operand;
use crate::runtime::{card, context, hardware, status};

/// An `owTensorSpec`.
#[repr(C)]
pub(crate) struct TensorSpec {
    data_type: i32,
    rank: u64,
    dims: [i64; MAX_RANK],
    bytes: u64,
}

impl TensorSpec {
    fn of(layout: &Layout) -> Self {
        Self {
            data_type: opwright_abi::data_type(layout.dtype()),
            rank: layout.rank() as u64,
            dims: std::array::from_fn(|axis| layout.shape().get(axis).map_or(0, |&extent| extent as i64)),
            bytes: layout.bytes() as u64,
        }
    }
}

/// Runs `body` as this attempt, and names the operator in its errors.
fn in_operator<T, O>(
    definition: &Definition,
    attempt: Attempt<O>,
    body: impl FnOnce() -> Result<T>,
) -> Result<T, Failure> {
    Ok(attempt.run(|| body().map_err(|error| error.in_operator(definition.name)))?)
}

/// # Safety
/// As for [`Arguments::read`]. `specs` must be null or have room for `capacity`.
#[allow(dead_code, reason = "a bundle may hold only CANN's entry points, which export no inference")]
pub(crate) unsafe fn infer(arguments: Arguments, specs: *mut TensorSpec, capacity: u64) -> Status {
    status(|services| {
        let definition = arguments.definition()?;
        // SAFETY: the caller promises it.
        let groups = unsafe { arguments.groups(definition, services) };
        in_operator(definition, Attempt::preparation(&groups), || {
            // SAFETY: the caller promises it.
            let values = unsafe { arguments.read(definition, services) }?.values;
            let layouts: Vec<_> = values.iter().map(|value| value.map(|operand| operand.layout)).collect();
            let outputs = definition.infer(&layouts)?;
            if capacity < outputs.len() as u64 {
                let expected = format!("at least {}", outputs.len());
                return Err(Error::new(ErrorKind::Value, "outputsNum", expected, capacity));
            }
            for (index, layout) in outputs.iter().enumerate() {
                required("outputs", (!specs.is_null()).then_some(()))?;
                // SAFETY: the index is below the capacity.
                unsafe { specs.add(index).write(TensorSpec::of(layout)) };
            }
            Ok(())
        })
    })
}

/// The state of an executor.
struct Planned {
    plan: Plan,
    tensors: Tensors,
    /// Of `tensors`, which may be given other addresses.
    views: Views,
}

type Views = (Vec<Value<View<'static>>>, Vec<ViewMut<'static>>);

/// A call's arguments and outputs.
struct Tensors {
    definition: &'static Definition,
    args: Vec<Value<Operand>>,
    outputs: Vec<Operand>,
}

impl Tensors {
    /// # Safety
    /// As for [`plan`].
    unsafe fn read(
        definition: &'static Definition,
        arguments: &Arguments,
        required_outputs: &[Opaque],
        services: &Services,
    ) -> Result<Self> {
        // SAFETY: the caller promises it.
        let Inputs { values: args, optional_outputs } = unsafe { arguments.read(definition, services) }?;
        let mut outputs = Vec::with_capacity(definition.outputs.len());
        for (index, output) in definition.outputs.iter().enumerate() {
            let optional = optional_outputs.iter().find(|(name, _)| *name == output.name);
            let handle = optional.map_or_else(|| required_outputs[index], |&(_, handle)| handle);
            if definition.outputs_for(&args).any(|wanted| wanted.name == output.name) {
                // SAFETY: the caller promises it.
                outputs.push(unsafe { Operand::read(output.name, handle, false, services) }?);
            } else if !handle.is_null() {
                let expected = format!("null, as {} is not set", output.when.unwrap_or_default());
                return Err(Error::new(ErrorKind::Value, output.name, expected, "a tensor"));
            }
        }
        Ok(Self { definition, args, outputs })
    }

    /// # Safety
    /// The views may be used only where the tensors' memory is valid, which is in the second phase.
    unsafe fn views(&self) -> Result<Views> {
        let mut args = Vec::with_capacity(self.args.len());
        for (param, value) in self.definition.params.iter().zip(&self.args) {
            let updated = matches!(param.kind, Kind::Updated(_));
            // SAFETY: the caller's promise.
            args.push(value.try_map(|operand| unsafe { operand.view(param.name, updated) })?);
        }
        let outputs = self.definition.outputs_for(&self.args).zip(&self.outputs);
        // SAFETY: the caller's promise.
        let outputs = outputs.map(|(output, operand)| unsafe { operand.view_mut(output.name) });
        Ok((args, outputs.collect::<Result<_>>()?))
    }

    fn bindings(&self) -> Vec<Binding> {
        let mut bindings = Vec::with_capacity(self.args.len() + self.outputs.len());
        for (param, value) in self.definition.params.iter().zip(&self.args) {
            let Some(accepts) = param.kind.accepts() else { continue };
            let place = Binding {
                input: !accepts.output,
                output: matches!(param.kind, Kind::Updated(_)),
                ..Binding::default()
            };
            let members = value.tensors().iter().enumerate();
            bindings.extend(members.map(|(member, operand)| Binding {
                tensor: operand.descriptor,
                member,
                ..place
            }));
            bindings.extend(value.tensors().is_empty().then_some(place));
        }
        let output =
            |operand: &Operand| Binding { tensor: operand.descriptor, output: true, ..Binding::default() };
        bindings.extend(self.outputs.iter().map(output));
        bindings
    }

    /// Gives each tensor, in the order of the bindings, the next address. Returns whether any has changed.
    fn rebind(&mut self, mut next: impl FnMut() -> usize) -> bool {
        let mut changed = false;
        self.for_each(|operand| {
            let address = std::ptr::with_exposed_provenance_mut(next());
            changed |= std::mem::replace(&mut operand.descriptor.data, address) != address;
        });
        changed
    }

    /// Moves the tensors to `addresses`, and brings their `views` up to date.
    ///
    /// # Safety
    /// As for [`Tensors::views`]. There must be an address for each binding that has a tensor.
    unsafe fn refresh(&mut self, views: &mut Views, addresses: *const usize) -> Result<()> {
        let mut index = 0..;
        // SAFETY: the caller promises the addresses.
        let moved = self.rebind(|| unsafe { *addresses.add(index.next().unwrap_or(0)) });
        // A failure leaves no views, so the next run cannot use stale ones.
        if moved || views.0.is_empty() {
            views.0.clear();
            // SAFETY: the caller's promise.
            *views = unsafe { self.views() }?;
        }
        Ok(())
    }

    fn for_each(&mut self, mut change: impl FnMut(&mut Operand)) {
        for value in &mut self.args {
            match value {
                Value::Tensor(operand) => change(operand),
                Value::Tensors(list) => Arc::make_mut(list).iter_mut().for_each(&mut change),
                _ => {}
            }
        }
        self.outputs.iter_mut().for_each(change);
    }
}

/// The first phase. After a failure the executor is null.
///
/// # Safety
/// As for [`Arguments::read`]. Each output must be null or an `aclTensor`, and each result null or writable.
pub(crate) unsafe fn plan(
    arguments: Arguments,
    outputs: &[Opaque],
    workspace_size: *mut u64,
    executor: *mut Opaque,
) -> Status {
    status(|services| {
        // SAFETY: the caller promises it.
        let (workspace_size, executor) =
            unsafe { (initialise(workspace_size, 0), initialise(executor, std::ptr::null())) };
        let definition = arguments.definition()?;
        // SAFETY: the caller promises it.
        let groups = unsafe { arguments.groups(definition, services) };
        let attempt = Attempt::preparation(&groups);
        let hardware = hardware(services)?;
        in_operator(definition, attempt, || {
            let workspace_size = required("workspaceSize", workspace_size)?;
            let executor = required("executor", executor)?;
            // SAFETY: the caller promises it.
            let mut tensors = unsafe { Tensors::read(definition, &arguments, outputs, services) }?;
            tensors.for_each(|operand| operand.layout = operand.layout.on(hardware.device()));
            // SAFETY: planning reads only their layouts.
            let (views, bindings) = (unsafe { tensors.views() }?, tensors.bindings());
            let plan = Plan::for_views(definition, &views.0, Some(&views.1), &hardware)?;
            *workspace_size = plan.workspace_size() as u64;
            let is_collective = views.0.iter().any(|arg| matches!(arg, Value::Handle(_)));
            // The native collectives are documented to have finished when they return.
            let deferred = is_collective && definition.entry_point.is_some();
            let refuse = is_collective.then_some(refuse as _);
            let state = Box::into_raw(Box::new(Planned { plan, tensors, views })).cast();
            let (operator, workspace_size) = (arguments.operator.as_ptr(), *workspace_size);
            let job = Job { operator, owner: owner(), state, workspace_size, deferred, run, refuse, release };
            // SAFETY: the job's functions take this state, which is `Send`, and none unwinds.
            *executor = unsafe { (services.create_executor)(job, bindings.as_ptr(), bindings.len()) };
            Ok(())
        })
    })
}

/// # Safety
/// `result` must be null, or writable for `'a`.
unsafe fn initialise<'a, T>(result: *mut T, value: T) -> Option<&'a mut T> {
    // SAFETY: the caller promises it.
    unsafe { result.cast::<std::mem::MaybeUninit<T>>().as_mut() }.map(|result| result.write(value))
}

/// The second phase.
///
/// # Safety
/// The workspace, and the tensors that the executor was planned with, must be valid memory.
pub(crate) unsafe fn launch(operator: &CStr, launch: Launch) -> Status {
    // SAFETY: the caller promises it.
    status(|services| Failure::check(unsafe { (services.launch)(operator.as_ptr(), launch) }))
}

unsafe extern "C" fn run(
    state: *mut c_void,
    addresses: *const usize,
    workspace: *mut u8,
    stream: GpuStream,
) -> Status {
    // SAFETY: the runtime passes back the state of `plan`, on one thread at a time.
    let Planned { plan, tensors, views } = unsafe { &mut *state.cast() };
    status(|services| {
        let attempt = Attempt::call(plan.args());
        let context = context(services)?;
        in_operator(plan.definition(), attempt, || {
            // SAFETY: the runtime passes an address for each binding that has a tensor, and this is the second phase.
            unsafe { tensors.refresh(views, addresses) }?;
            refuse_slots(plan.definition(), views)?;
            if let Device::Ascend(_) = plan.hardware().device() {
                // SAFETY: the stream is the caller's, who lends the memory until it has been waited for.
                return unsafe { crate::npu::enqueue(plan, &views.0, &mut views.1, workspace, stream.raw) };
            }
            if let device @ Device::Cuda(_) = plan.hardware().device() {
                let layout = Layout::new(DType::U8, &[plan.workspace_size()])?.on(device);
                // SAFETY: the stream is the runtime's, and the caller lends the memory until it has been waited for.
                return unsafe {
                    let queue = Stream::from_raw(card(stream.ordinal)?, stream.raw);
                    plan.enqueue(&queue, &views.0, &mut views.1, ViewMut::from_raw(workspace, layout)?)
                };
            }
            let workspace = match plan.workspace_size() {
                0 => &mut [],
                // SAFETY: the runtime has checked that the caller lends at least these bytes.
                len => unsafe { std::slice::from_raw_parts_mut(workspace, len) },
            };
            plan.run_values(&context, &views.0, &mut views.1, workspace)
        })
    })
}

/// A slot is described as memory is, but has none.
fn refuse_slots(definition: &Definition, (args, outputs): &Views) -> Result<()> {
    let values = definition.params.iter().zip(args);
    let inputs = values.flat_map(|(param, value)| value.tensors().iter().map(|&view| (param.name, view)));
    let outputs = definition.outputs_for(args).zip(outputs).map(|(output, view)| (output.name, view.view()));
    let Some((name, _)) = inputs.chain(outputs).find(|(_, view)| Slot::of(view).is_some()) else {
        return Ok(());
    };
    let got = "a slot of a program, whose calls go to owProgramAddCall";
    Err(Error::new(ErrorKind::Value, name, "a tensor in memory", got))
}

/// Adds a planned call to a program.
///
/// # Safety
/// The runtime must have lent `job` and `addresses`. The tensors that are no slots must be valid memory whenever the
/// program runs.
pub(crate) unsafe fn record(
    job: &Job,
    addresses: *const usize,
    recorder: &mut Recorder<'static>,
) -> Result<()> {
    if job.owner != owner() {
        return Err(Error::new(ErrorKind::Value, "executor", "one of this library", "one of another bundle"));
    }
    // SAFETY: it is the state of `plan`, and the runtime keeps other threads out.
    let Planned { plan, tensors, views } = unsafe { &mut *job.state.cast() };
    let definition = plan.definition();
    // SAFETY: the caller promises it.
    unsafe { tensors.refresh(views, addresses) }.map_err(|error| error.in_operator(definition.name))?;
    let outputs = output_slots(definition, &views.0, &views.1)?;
    recorder.record_values(definition, &views.0, Some(&outputs)).map(drop)
}

/// Each operator library in a process has its own.
fn owner() -> Opaque {
    static MARK: u8 = 0;
    (&raw const MARK).cast()
}

unsafe extern "C" fn refuse(state: *mut c_void, text: *const u8, len: usize, in_turn: bool) {
    // SAFETY: the runtime passes back the state of `plan`, on one thread at a time, and lends the text.
    let (Planned { plan, .. }, text) = unsafe { (&*state.cast(), std::slice::from_raw_parts(text, len)) };
    status(|_| {
        let attempt = if in_turn { Attempt::call(plan.args()) } else { Attempt::preparation(plan.args()) };
        attempt.end(Some(&String::from_utf8_lossy(text)));
        Ok(())
    });
}

unsafe extern "C" fn release(state: *mut c_void) {
    // SAFETY: the runtime passes back the state of `plan`, once.
    drop(unsafe { Box::from_raw(state.cast::<Planned>()) });
}
