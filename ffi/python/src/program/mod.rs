//! Recorded programs. An operator that is given a `Slot` records its call instead of running it.

mod run;
mod slot;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use opwright::{DType, Definition, Error, ErrorKind, Layout, Recorder, Value};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use self::run::{Binding, Finished, check_is_its_memory};
pub(crate) use self::slot::Slot;
use crate::error::{Failure, Result};
use crate::operator::{given_outputs, returned};
use crate::torch::Torch;
use crate::{argument, tensor};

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

struct Recording {
    recorder: Recorder<'static>,
    bindings: Vec<Binding>,
    /// By the addresses of the objects, which `bindings` keeps alive.
    constants: HashMap<usize, opwright::Slot>,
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
    fn input(this: &Bound<Self>, shape: Vec<isize>, dtype: &Bound<PyAny>) -> Result<Slot> {
        Self::declare(this, Some(Binding::Input), &shape, dtype)
    }

    /// A dense tensor that each run is given, and that calls may also write, such as a cache.
    fn updated(this: &Bound<Self>, shape: Vec<isize>, dtype: &Bound<PyAny>) -> Result<Slot> {
        Self::declare(this, Some(Binding::Updated), &shape, dtype)
    }

    /// A dense tensor in the workspace, for calls to fill part by part with `out=`.
    fn buffer(this: &Bound<Self>, shape: Vec<isize>, dtype: &Bound<PyAny>) -> Result<Slot> {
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
        self.record(|recording| Ok(recording.recorder.check_outputs(&slots)?))?;
        let Recording { recorder, bindings, .. } = *self.take_recording()?;
        _ = self.finished.set(Finished { program: recorder.finish(&slots)?, bindings });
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

    /// See [`Finished::run`].
    #[pyo3(signature = (args, out, seconds = None, again = None))]
    fn _run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
        seconds: Option<&Bound<'py, PyAny>>,
        again: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        self.finished()?.run(args, out, seconds, again)
    }

    fn __repr__(&self) -> String {
        self.finished.get().map_or("a program that is being recorded".into(), |done| done.program.to_string())
    }

    fn __traverse__(&self, visit: PyVisit) -> std::result::Result<(), PyTraverseError> {
        let guard = self.recording.try_lock().ok();
        let recording = guard.as_ref().and_then(|guard| guard.as_ref()).map(|recording| &recording.bindings);
        for binding in
            self.finished.get().map(|finished| &finished.bindings).or(recording).into_iter().flatten()
        {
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
        extents: &[isize],
        dtype: &Bound<PyAny>,
    ) -> Result<Slot> {
        let dtype: DType = argument::dtype_name(dtype)?.parse()?;
        let shape: Option<Vec<_>> = extents.iter().map(|&extent| usize::try_from(extent).ok()).collect();
        let refuse = || Error::new(ErrorKind::Shape, "shape", "no negative extent", format!("{extents:?}"));
        let shape = &shape.ok_or_else(refuse)?;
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
