//! What each operator's three functions do.

use std::ffi::{CStr, c_void};

use opwright::{
    Definition, Error, ErrorKind, Hardware, Kind, Layout, MAX_RANK, Plan, Result, Value, View, ViewMut,
};
use opwright_abi::{Failure, Job, Launch, Opaque, Services, Status, required};

use crate::arguments::{Arguments, Operand};
use crate::runtime::{context, status};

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

/// Runs `body`, and names the operator in its errors.
fn in_operator<T>(definition: &Definition, body: impl FnOnce() -> Result<T>) -> Result<T, Failure> {
    Ok(body().map_err(|error| error.in_operator(definition.name))?)
}

/// # Safety
/// As for [`Arguments::read`]. `specs` must be null or have room for `capacity`.
pub(crate) unsafe fn infer(arguments: Arguments, specs: *mut TensorSpec, capacity: u64) -> Status {
    status(|services| {
        let definition = arguments.definition()?;
        in_operator(definition, || {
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

/// The state of an executor: a plan, and the addresses to run it on.
struct Planned {
    plan: Plan,
    args: Vec<Value<View<'static>>>,
    outputs: Vec<ViewMut<'static>>,
}

impl Planned {
    /// # Safety
    /// As for [`plan`].
    unsafe fn new(
        definition: &'static Definition,
        arguments: &Arguments,
        required_outputs: &[Opaque],
        services: &Services,
        hardware: &Hardware,
    ) -> Result<Self> {
        // SAFETY: the caller promises it.
        let inputs = unsafe { arguments.read(definition, services) }?;
        let mut args = Vec::with_capacity(inputs.values.len());
        for (param, value) in definition.params.iter().zip(&inputs.values) {
            let updated = matches!(param.kind, Kind::Updated(_));
            // SAFETY: the views are used in the second phase alone, whose caller promises the memory.
            args.push(value.try_map(|operand| unsafe { operand.view(param.name, updated) })?);
        }

        let mut outputs = Vec::with_capacity(definition.outputs.len());
        for (index, output) in definition.outputs.iter().enumerate() {
            let optional = inputs.optional_outputs.iter().find(|(name, _)| *name == output.name);
            let handle = optional.map_or_else(|| required_outputs[index], |&(_, handle)| handle);
            if definition.outputs_for(&args).any(|wanted| wanted.name == output.name) {
                // SAFETY: as for the inputs.
                outputs.push(unsafe { Operand::read(output.name, handle, services)?.view_mut(output.name) }?);
            } else if !handle.is_null() {
                let expected = format!("null, as {} is not set", output.when.unwrap_or_default());
                return Err(Error::new(ErrorKind::Value, output.name, expected, "a tensor"));
            }
        }
        Ok(Self { plan: Plan::for_views(definition, &args, Some(&outputs), hardware)?, args, outputs })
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
        let (definition, hardware) = (arguments.definition()?, context(services)?.hardware());
        in_operator(definition, || {
            let workspace_size = required("workspaceSize", workspace_size)?;
            let executor = required("executor", executor)?;
            // SAFETY: the caller promises it.
            let planned = unsafe { Planned::new(definition, &arguments, outputs, services, &hardware) }?;
            *workspace_size = planned.plan.workspace_size() as u64;
            let state = Box::into_raw(Box::new(planned)).cast();
            let job = Job { operator: arguments.operator.as_ptr(), state, run, release };
            // SAFETY: `run` and `release` take this state, which is `Send`, and neither unwinds.
            *executor = unsafe { (services.create_executor)(job) };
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

unsafe extern "C" fn run(state: *mut c_void, workspace: *mut u8, size: u64) -> Status {
    // SAFETY: the runtime passes back the state of `plan`, on one thread at a time.
    let Planned { plan, args, outputs } = unsafe { &mut *state.cast() };
    status(|services| {
        let context = context(services)?;
        in_operator(plan.definition(), || {
            required("workspace", (size == 0 || !workspace.is_null()).then_some(()))?;
            let workspace = match plan.workspace_size().min(size as usize) {
                0 => &mut [],
                // SAFETY: the caller of the second phase lends at least these bytes.
                len => unsafe { std::slice::from_raw_parts_mut(workspace, len) },
            };
            plan.run_values(&context, args, outputs, workspace)
        })
    })
}

unsafe extern "C" fn release(state: *mut c_void) {
    // SAFETY: the runtime passes back the state of `plan`, once.
    drop(unsafe { Box::from_raw(state.cast::<Planned>()) });
}
