//! Recorded programs. An operator that is given a `Slot` records its call instead of running it.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use opwright::{
    Bindings, DType, Definition, Device, Error, ErrorKind, Layout, Recorder, Value, View, ViewMut,
};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::argument;
use crate::error::{Failure, Result};
use crate::operator::{given_outputs, returned};
use crate::plans::Kept;
use crate::slot::Slot;
use crate::tensor::{self, Library, Owner};
use crate::torch::Torch;

thread_local! {
    static INVARIANT: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread's calls outside a program are planned as an invariant program's are. Returns what it was.
#[pyfunction]
pub(crate) fn set_invariant(invariant: bool) -> bool {
    INVARIANT.replace(invariant)
}

pub(crate) fn is_invariant() -> bool {
    INVARIANT.get()
}

/// Where a run finds one of its tensors. Python may move a constant's memory, so each is an input to the Rust program.
enum Binding {
    Input,
    Updated,
    Constant(Py<PyAny>),
}

struct Recording {
    recorder: Recorder<'static>,
    bindings: Vec<Binding>,
    /// By the addresses of the objects, which `bindings` keeps alive.
    constants: HashMap<usize, opwright::Slot>,
}

struct Finished {
    program: opwright::Program<'static>,
    bindings: Vec<Binding>,
    arguments: usize,
}

/// The base of `opwright.Program`.
#[pyclass(frozen, subclass, module = "opwright._native")]
pub(crate) struct Program {
    /// It is taken out while it is used, so no Python code runs under the lock.
    recording: Mutex<Option<Box<Recording>>>,
    finished: OnceLock<Finished>,
}

#[pymethods]
impl Program {
    #[new]
    #[pyo3(signature = (*, invariant = false))]
    fn new(invariant: bool) -> Result<Self> {
        let context = Torch::attached().map_or_else(opwright::context, Torch::context)?;
        let recorder = Recorder::new(&context.invariant(invariant).hardware())?;
        let recording = Recording { recorder, bindings: Vec::new(), constants: HashMap::new() };
        Ok(Self { recording: Mutex::new(Some(Box::new(recording))), finished: OnceLock::new() })
    }

    /// A dense tensor that each run is given to read.
    fn input(this: &Bound<Self>, shape: Vec<usize>, dtype: &Bound<PyAny>) -> Result<Slot> {
        Self::declare(this, Some(Binding::Input), &shape, dtype)
    }

    /// A dense tensor that each run is given, and that calls may also write, such as a cache.
    fn updated(this: &Bound<Self>, shape: Vec<usize>, dtype: &Bound<PyAny>) -> Result<Slot> {
        Self::declare(this, Some(Binding::Updated), &shape, dtype)
    }

    /// A dense tensor in the workspace, for calls to fill part by part with `out=`.
    fn buffer(this: &Bound<Self>, shape: Vec<usize>, dtype: &Bound<PyAny>) -> Result<Slot> {
        Self::declare(this, None, &shape, dtype)
    }

    /// A tensor that every run reads as it then is. A call needs one only if it has no other slot.
    fn constant(this: &Bound<Self>, tensor: Bound<PyAny>) -> Result<Slot> {
        let slot = this.get().record(|recording| recording.constant(tensor, "tensor"))?;
        Ok(Slot::new(this, slot))
    }

    /// Ends the recording. A run returns these results.
    #[pyo3(signature = (*outputs))]
    fn finish(&self, outputs: &Bound<PyTuple>) -> Result<()> {
        let slots: Vec<_> =
            outputs.iter().map(|output| Slot::read("outputs", &output)).collect::<Result<_>>()?;
        let Recording { recorder, bindings, .. } = *self.take_recording()?;
        let arguments = bindings.iter().filter(|binding| !matches!(binding, Binding::Constant(_))).count();
        _ = self.finished.set(Finished { program: recorder.finish(&slots)?, bindings, arguments });
        Ok(())
    }

    /// The name of each call's operator, in order.
    #[getter]
    fn calls(&self) -> Result<Vec<&'static str>> {
        Ok(self.finished()?.program.calls().map(|definition| definition.name).collect())
    }

    /// The bytes that its buffers and its kernels' scratch memory take.
    #[getter]
    fn workspace_size(&self) -> Result<usize> {
        Ok(self.finished()?.program.workspace_size())
    }

    /// Runs it on the tensors' memory. With `seconds`, a list, it appends the time of each call.
    #[pyo3(signature = (args, out, seconds = None))]
    fn _run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
        seconds: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        self.finished()?.run(args, out, seconds)
    }

    fn __repr__(&self) -> String {
        self.finished.get().map_or("a program that is being recorded".into(), |done| done.program.to_string())
    }

    fn __traverse__(&self, visit: PyVisit) -> std::result::Result<(), PyTraverseError> {
        for binding in self.finished.get().iter().flat_map(|finished| &finished.bindings) {
            if let Binding::Constant(object) = binding {
                visit.call(object)?;
            }
        }
        Ok(())
    }
}

impl Program {
    fn take_recording(&self) -> Result<Box<Recording>> {
        let taken = self.recording.lock().unwrap_or_else(PoisonError::into_inner).take();
        let got = "one that has been finished, or that another thread is recording";
        taken.ok_or_else(|| Error::new(ErrorKind::Value, "program", "one that is being recorded", got).into())
    }

    fn record<R>(&self, work: impl FnOnce(&mut Recording) -> Result<R>) -> Result<R> {
        let mut recording = self.take_recording()?;
        let result = work(&mut recording);
        *self.recording.lock().unwrap_or_else(PoisonError::into_inner) = Some(recording);
        result
    }

    fn finished(&self) -> Result<&Finished> {
        let refuse =
            || Error::new(ErrorKind::Value, "program", "one that has been finished", "one that has not");
        Ok(self.finished.get().ok_or_else(refuse)?)
    }

    fn declare(
        this: &Bound<Self>,
        binding: Option<Binding>,
        shape: &[usize],
        dtype: &Bound<PyAny>,
    ) -> Result<Slot> {
        let dtype: DType = argument::dtype_name(dtype)?.parse()?;
        let layout = Layout::new(dtype, shape)?;
        let slot = this.get().record(|Recording { recorder, bindings, .. }| {
            let slot = match binding {
                None => recorder.buffer(dtype, shape),
                Some(Binding::Updated) => recorder.updated(&layout),
                Some(_) => recorder.input(&layout),
            }?;
            bindings.extend(binding);
            Ok(slot)
        })?;
        Ok(Slot::new(this, slot))
    }

    /// Records a call whose tensors are still Python's objects, and returns its slots.
    pub(crate) fn record_call<'py>(
        this: &Bound<'py, Self>,
        definition: &'static Definition,
        args: &[Value<Bound<'py, PyAny>>],
        out: &Bound<'py, PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let given = (!out.is_none()).then(|| {
            let objects = given_outputs(out, definition.outputs_for(args).count())?;
            objects.iter().map(|object| Slot::read("out", &object)).collect::<Result<Vec<_>>>()
        });
        let given = given.transpose()?;
        let slots = this.get().record(|recording| {
            let mut views = Vec::with_capacity(args.len());
            for (param, value) in definition.params.iter().zip(args) {
                views.push(value.try_map(|object| match object.cast::<Slot>() {
                    Ok(slot) => Ok(slot.get().slot.view()),
                    Err(_) if matches!(param.kind, opwright::Kind::Updated(_)) => {
                        Err(Failure::wrong_type(param.name, "a slot, such as Program.updated gives", object))
                    }
                    Err(_) => recording.constant(object.clone(), param.name).map(opwright::Slot::view),
                })?);
            }
            Ok(recording.recorder.record_values(definition, &views, given.as_deref())?)
        })?;
        let py = this.py();
        returned(py, slots.into_iter().map(|slot| Ok(Bound::new(py, Slot::new(this, slot))?.into_any())))
    }
}

impl Recording {
    fn constant(&mut self, object: Bound<PyAny>, name: &str) -> Result<opwright::Slot> {
        let key = object.as_ptr().addr();
        if let Some(&slot) = self.constants.get(&key) {
            return Ok(slot);
        }
        check_is_its_memory(&object, name, false)?;
        let mut owners = Vec::new();
        // SAFETY: only the layout is read.
        let layout = *unsafe { tensor::borrow(object.clone(), name, &mut owners) }?.layout();
        let slot = self.recorder.input(&layout).map_err(|error| error.of_argument(name))?;
        self.bindings.push(Binding::Constant(object.unbind()));
        self.constants.insert(key, slot);
        Ok(slot)
    }
}

impl Finished {
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
        seconds: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, program) = (args.py(), &self.program);
        if args.len() != self.arguments {
            let expected = format!("{} tensors, one for each input and each updated slot", self.arguments);
            return Err(Error::new(ErrorKind::Type, "program", expected, args.len()).into());
        }
        let _event = Torch::attached().map_or(Ok(None), |torch| torch.profile(py, "program"))?;
        let records_gradients = Torch::attached().map_or(Ok(false), |torch| torch.records_gradients(py))?;

        // The views' owners. They outlive every use of the views.
        let mut owners: Vec<Owner> = Vec::with_capacity(self.bindings.len());
        let mut inputs: Vec<View> = Vec::with_capacity(program.inputs().len());
        let mut updated: Vec<ViewMut> = Vec::with_capacity(program.updated().len());
        let mut given = args.iter().enumerate();
        for binding in &self.bindings {
            let (position, object) = match binding {
                Binding::Constant(object) => (None, object.bind(py).clone()),
                _ => given
                    .next()
                    .map(|(position, object)| (Some(position), object))
                    .expect("they were counted"),
            };
            let name =
                || position.map_or("a constant".into(), |position| format!("argument {}", position + 1));
            let bind = || {
                check_is_its_memory(&object, "tensor", records_gradients)?;
                if let Binding::Updated = binding {
                    // SAFETY: `owners` lasts until the run is over, and the program checks for overlap.
                    let view = unsafe { tensor::borrow_mut(object, "tensor", &mut owners) }?;
                    check_layout(&program.updated()[updated.len()], &view)?;
                    updated.push(view);
                    return owners.last().map_or(Ok(()), |owner| owner.check_not_frozen("tensor"));
                }
                // SAFETY: `owners` lasts until the run is over.
                let view = unsafe { tensor::borrow(object, "tensor", &mut owners) }?;
                check_layout(&program.inputs()[inputs.len()], &view)?;
                inputs.push(view);
                Ok(())
            };
            bind().map_err(|failure: Failure| failure.amend(|error| error.of_argument(name())))?;
        }

        let mut results: Vec<Owner> = Vec::with_capacity(program.outputs().len());
        let mut outputs: Vec<ViewMut> = Vec::with_capacity(program.outputs().len());
        let first =
            owners.iter().find(|owner| args.iter().next().is_none_or(|first| first.is(&owner.object)));
        let library = match first {
            Some(first) if out.is_none() => Library::of(first, Device::Cpu)?,
            _ => Library::Unknown,
        };
        if out.is_none() {
            for layout in program.outputs() {
                // SAFETY: `results` lasts until the run is over.
                outputs.push(unsafe { library.allocate(py, layout, "outputs", &mut results) }?);
            }
        } else {
            for object in given_outputs(out, program.outputs().len())? {
                check_is_its_memory(&object, "out", records_gradients)?;
                // SAFETY: likewise, and the program checks for overlap.
                outputs.push(unsafe { tensor::borrow_mut(object, "out", &mut results) }?);
            }
            results.iter().try_for_each(|owner| owner.check_not_frozen("out"))?;
        }

        let context =
            owners.iter().find_map(|owner| owner.torch).map_or_else(opwright::context, Torch::context)?;
        let is_timed = seconds.is_some();
        let times = Kept::with(|kept| {
            kept.in_workspace(program.workspace_size(), |workspace| {
                let bindings = Bindings { inputs: &inputs, updated: &mut updated, outputs: &mut outputs };
                py.detach(|| match is_timed {
                    true => program.profile(&context, bindings, workspace),
                    false => program.run(&context, bindings, workspace).map(|()| Vec::new()),
                })
            })
        });
        // A run that fails part of the way has written too.
        let written =
            owners.iter().filter(|owner| owner.is_written).chain(results.iter().filter(|_| !out.is_none()));
        written.into_iter().try_for_each(|owner| owner.finish_writing())?;
        let times: Vec<f64> = times?.iter().map(|time| time.as_secs_f64()).collect();
        if let Some(seconds) = seconds {
            seconds.call_method1("extend", (times,))?;
        }
        returned(py, results.into_iter().map(|result| library.adopt(result)))
    }
}

fn check_layout(recorded: &Layout, given: &Layout) -> Result<()> {
    if recorded == given {
        return Ok(());
    }
    let kind = if recorded.dtype() == given.dtype() { ErrorKind::Shape } else { ErrorKind::Type };
    Err(Error::new(kind, "tensor", format!("{recorded:?}, as recorded"), format!("{given:?}")).into())
}

/// torch does not see a run, so a subclass's own operations or a gradient would be lost in silence.
fn check_is_its_memory(object: &Bound<PyAny>, name: &str, records_gradients: bool) -> Result<()> {
    let Some(torch) = Torch::of(object) else { return Ok(()) };
    if torch.is_subclass(object) {
        return Err(Failure::wrong_type(name, "a tensor of no subclass", object));
    }
    if records_gradients && object.getattr(intern!(object.py(), "requires_grad"))?.is_truthy()? {
        let message = "a program has no gradient; run it under torch.no_grad(), or detach its tensors";
        return Err(pyo3::exceptions::PyNotImplementedError::new_err(message).into());
    }
    Ok(())
}
