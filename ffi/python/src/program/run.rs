//! Running a finished program on Python's tensors.

use std::time::Duration;

use opwright::{Bindings, Device, Error, ErrorKind, Layout, View, ViewMut};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{Failure, Result};
use crate::operator::{given_outputs, returned};
use crate::plans::Kept;
use crate::tensor::{self, Library, Owner};
use crate::torch::Torch;

/// Where a run finds one of its tensors. Python may move a constant's memory, so each is an input to the Rust program.
pub(super) enum Binding {
    Input,
    Updated,
    Constant(Py<PyAny>),
}

impl Binding {
    fn is_argument(&self) -> bool {
        !matches!(self, Self::Constant(_))
    }

    /// `position` counts the arguments from one.
    fn name(&self, position: usize) -> String {
        if self.is_argument() { format!("argument {position}") } else { "a constant".into() }
    }
}

pub(super) struct Finished {
    pub(super) program: opwright::Program<'static>,
    /// In the order in which they were declared.
    pub(super) bindings: Vec<Binding>,
}

/// The tensors of one run, with the owners that keep their memory in place.
struct Borrowed<'py> {
    inputs: Vec<View<'py>>,
    updated: Vec<ViewMut<'py>>,
    outputs: Vec<ViewMut<'py>>,
    /// One for each binding.
    owners: Vec<Owner<'py>>,
    results: Vec<Owner<'py>>,
    library: Library<'py>,
}

impl Finished {
    /// With `seconds`, a list, it appends the time of each call. With `again`, it calls that after each run, and runs
    /// once more if the answer is true. The tensors stay borrowed meanwhile: it may write them, but not move them.
    pub(super) fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
        seconds: Option<&Bound<'py, PyAny>>,
        again: Option<&Bound<'py, PyAny>>,
    ) -> Result<Bound<'py, PyAny>> {
        let py = args.py();
        let mut borrowed = self.borrow(args, out).inspect_err(|_| self.refuse(py))?;
        let mut run_all = || -> Result<()> {
            loop {
                let times = self.run_once(py, &mut borrowed, seconds.is_some())?;
                if let Some(seconds) = seconds {
                    let times: Vec<f64> = times.iter().map(Duration::as_secs_f64).collect();
                    seconds.call_method1("extend", (times,))?;
                }
                if !again.map_or(Ok(false), |again| again.call0()?.is_truthy())? {
                    return Ok(());
                }
            }
        };
        let outcome = run_all();
        // A run that fails part of the way has written too.
        let Borrowed { owners, results, library, .. } = borrowed;
        let given = results.iter().filter(|_| !out.is_none());
        owners.iter().filter(|owner| owner.is_written).chain(given).try_for_each(Owner::finish_writing)?;
        outcome?;
        returned(py, results.into_iter().map(|result| library.adopt(result)))
    }

    fn run_once(&self, py: Python, borrowed: &mut Borrowed, is_timed: bool) -> Result<Vec<Duration>> {
        let (program, Borrowed { inputs, updated, outputs, owners, .. }) = (&self.program, borrowed);
        let _event = Torch::attached().map_or(Ok(None), |torch| torch.profile(py, "program"))?;
        let context =
            owners.iter().find_map(|owner| owner.torch).map_or_else(opwright::context, Torch::context)?;
        let run = |workspace: &mut [u8]| {
            let bindings = Bindings { inputs, updated, outputs };
            py.detach(|| match is_timed {
                true => program.profile(&context, bindings, workspace),
                false => program.run(&context, bindings, workspace).map(|()| Vec::new()),
            })
        };
        let outcome = Kept::with(|kept| {
            kept.in_workspace(program.workspace_size(), run).inspect_err(|_| self.refuse(py))?
        });
        Ok(outcome.map_err(|error| self.with_pythons_names(error))?)
    }

    /// The Rust program has a list of inputs, with the constants among them, and one of updated tensors.
    fn with_pythons_names(&self, mut error: Error) -> Error {
        let (mut inputs, mut updated, mut arguments) = (0, 0, 0);
        for binding in &self.bindings {
            let (list, index) = match binding {
                Binding::Updated => ("updated", &mut updated),
                _ => ("inputs", &mut inputs),
            };
            arguments += usize::from(binding.is_argument());
            error = error.renaming(&format!("{list}[{index}]"), &binding.name(arguments));
            *index += 1;
        }
        error
    }

    fn refuse(&self, py: Python) {
        py.detach(|| self.program.refuse(&"a run whose tensors were refused"));
    }

    fn borrow<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        let (py, program) = (args.py(), &self.program);
        let count = self.bindings.iter().filter(|binding| binding.is_argument()).count();
        if args.len() != count {
            let expected = format!("{count} tensors, one for each input and each updated slot");
            return Err(Error::new(ErrorKind::Type, "program", expected, args.len()).into());
        }
        let records_gradients = Torch::attached().map_or(Ok(false), |torch| torch.records_gradients(py))?;
        let mut borrowed = Borrowed {
            inputs: Vec::with_capacity(program.inputs().len()),
            updated: Vec::with_capacity(program.updated().len()),
            outputs: Vec::with_capacity(program.outputs().len()),
            owners: Vec::with_capacity(self.bindings.len()),
            results: Vec::with_capacity(program.outputs().len()),
            library: Library::Unknown,
        };

        let mut position = 0;
        for binding in &self.bindings {
            let object = match binding {
                Binding::Constant(object) => object.bind(py).clone(),
                _ => args.get_item(position)?,
            };
            position += usize::from(binding.is_argument());
            check_is_its_memory(&object, "tensor", records_gradients)
                .and_then(|()| borrowed.add(object, matches!(binding, Binding::Updated), program))
                .map_err(|failure| failure.amend(|error| error.of_argument(binding.name(position))))?;
        }

        let Borrowed { outputs, owners, results, library, .. } = &mut borrowed;
        if out.is_none() {
            if let Some(first) = owners.get(self.bindings.iter().position(Binding::is_argument).unwrap_or(0))
            {
                *library = Library::of(first, Device::Cpu)?;
            }
            for layout in program.outputs() {
                // SAFETY: the view and its owner are dropped together.
                outputs.push(unsafe { library.allocate(py, layout, "outputs", results) }?);
            }
        } else {
            for object in given_outputs(out, program.outputs().len())? {
                check_is_its_memory(&object, "out", records_gradients)?;
                // SAFETY: likewise, and the program checks for overlap.
                outputs.push(unsafe { tensor::borrow_mut(object, "out", results) }?);
            }
            results.iter().try_for_each(|owner| owner.check_not_frozen("out"))?;
        }
        Ok(borrowed)
    }
}

impl<'py> Borrowed<'py> {
    /// Adds the next input, or the next tensor that is updated.
    fn add(
        &mut self,
        object: Bound<'py, PyAny>,
        is_updated: bool,
        program: &opwright::Program,
    ) -> Result<()> {
        if is_updated {
            // SAFETY: the view and its owner are dropped together, and the program checks for overlap.
            let view = unsafe { tensor::borrow_mut(object, "tensor", &mut self.owners) }?;
            check_layout(&program.updated()[self.updated.len()], &view)?;
            self.updated.push(view);
            return self.owners.last().map_or(Ok(()), |owner| owner.check_not_frozen("tensor"));
        }
        // SAFETY: the view and its owner are dropped together.
        let view = unsafe { tensor::borrow(object, "tensor", &mut self.owners) }?;
        check_layout(&program.inputs()[self.inputs.len()], &view)?;
        self.inputs.push(view);
        Ok(())
    }
}

/// The program would check it too, but counts the constants among its inputs.
fn check_layout(recorded: &Layout, given: &Layout) -> Result<()> {
    if recorded == given {
        return Ok(());
    }
    let kind = if recorded.dtype() == given.dtype() { ErrorKind::Shape } else { ErrorKind::Type };
    Err(Error::new(kind, "tensor", format!("{recorded:?}, as recorded"), format!("{given:?}")).into())
}

/// torch does not see a run, so a subclass's own operations or a gradient would be lost in silence.
pub(super) fn check_is_its_memory(object: &Bound<PyAny>, name: &str, records_gradients: bool) -> Result<()> {
    let Some(torch) = Torch::of(object) else { return Ok(()) };
    if torch.is_subclass(object) {
        return Err(Failure::wrong_type(name, "a tensor of no subclass", object));
    }
    if records_gradients && object.getattr(intern!(object.py(), "requires_grad"))?.is_truthy()? {
        let message = "a program has no gradient; run it under torch.no_grad(), or detach its tensors";
        return Err(PyNotImplementedError::new_err(message).into());
    }
    Ok(())
}
