//! One operator, called with a tuple of arguments.

use std::cell::Cell;

use opwright::{Definition, Draw, Error, ErrorKind, Kind, Layout, Param, Plan, Value, View, Workspace};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, intern};

use crate::argument;
use crate::array::Array;
use crate::error::{Failure, Result};
use crate::tensor::{Borrowed, Library};
use crate::torch::Torch;

thread_local! {
    /// Grows to the largest plan that the thread has run.
    static WORKSPACE: Cell<Workspace> = Cell::default();
}

/// A native operator. Its methods take one argument for each parameter, in order.
#[pyclass(frozen, module = "opwright._native")]
pub(crate) struct Operator(pub(crate) &'static Definition);

/// A shape and the name of a dtype.
type Outline = (Vec<usize>, String);

#[pymethods]
impl Operator {
    /// Runs it, or returns `NotImplemented` if the call has to go through torch's dispatcher.
    fn try_run<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        if self.needs_dispatcher(args, out)? {
            // The dispatcher would refuse these with a `RuntimeError`.
            let is_tensor = |param: &Param, object: Bound<PyAny>| match object.hasattr("__dlpack__")? {
                true => Ok(()),
                false => Err(Failure::wrong_type(param.name, param.kind, &object)),
            };
            self.read(args, is_tensor).map_err(|failure| self.own(failure))?;
            return Ok(args.py().NotImplemented().into_bound(args.py()));
        }
        self.run(args, out)
    }

    /// Runs it on the tensors' memory, whatever their classes and gradients.
    fn run<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        self.call(args, out).map_err(|failure| self.own(failure))
    }

    /// Checks arguments whose tensors are `(shape, dtype name)`, and gives the outputs in that form.
    fn infer(&self, args: &Bound<PyTuple>) -> Result<Vec<Outline>> {
        let args = self.read(args, |param, outline| {
            let (shape, dtype): Outline = outline.extract()?;
            let layout = dtype.parse().and_then(|dtype| Layout::new(dtype, &shape));
            Ok(layout.map_err(|error| error.of_argument(param.name))?)
        });
        let outputs = self.0.infer(&args.map_err(|failure| self.own(failure))?)?;
        Ok(outputs
            .iter()
            .map(|layout| (layout.shape().to_vec(), layout.dtype().long_name().into()))
            .collect())
    }

    /// The definition's sample arguments in this floating type, with `Array`s for tensors.
    fn samples<'py>(&self, py: Python<'py>, dtype: &str, seed: u64) -> Result<Vec<Vec<Bound<'py, PyAny>>>> {
        let array =
            |tensor: &opwright::Tensor| Ok(Array::from(tensor.view().to_tensor()?).into_bound_py_any(py)?);
        let cases = self.0.samples(&mut Draw::new(dtype.parse()?, seed));
        cases
            .iter()
            .map(|case| case.iter().map(|value| argument::write(py, value, array)).collect())
            .collect()
    }
}

impl Operator {
    fn own(&self, failure: Failure) -> Failure {
        failure.amend(|error| error.in_operator(self.0.name))
    }

    fn read<'py, T>(
        &self,
        args: &Bound<'py, PyTuple>,
        tensor: impl Fn(&Param, Bound<'py, PyAny>) -> Result<T>,
    ) -> Result<Vec<Value<T>>> {
        let params = self.0.params;
        if args.len() != params.len() {
            return Err(Error::new(ErrorKind::Type, "arguments", params.len(), args.len()).into());
        }
        let mut values = Vec::with_capacity(params.len());
        for (param, object) in params.iter().zip(args) {
            values.push(argument::read(param, object, |object| tensor(param, object))?);
        }
        Ok(values)
    }

    /// Whether a torch tensor of the call is more than its memory, or needs a gradient.
    fn needs_dispatcher(&self, args: &Bound<PyTuple>, out: &Bound<PyAny>) -> PyResult<bool> {
        let py = args.py();
        let mut recording = None;
        let mut needs = |object: &Bound<PyAny>| -> PyResult<bool> {
            let Some(torch) = Torch::of(object) else { return Ok(false) };
            let recording = match recording {
                Some(known) => known,
                None => *recording.insert(torch.records_gradients(py)?),
            };
            Ok(torch.is_special(object)?
                || recording && object.getattr(intern!(py, "requires_grad"))?.is_truthy()?)
        };
        let tensors = self.0.params.iter().zip(args).filter(|(param, _)| param.kind.accepts().is_some());
        for object in tensors.map(|(_, object)| object).chain([out.clone()]) {
            if needs(&object)? {
                return Ok(true);
            }
            for item in argument::items(&object).into_iter().flatten() {
                if needs(&item)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn call<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let (py, definition) = (args.py(), self.0);
        let args = self.read(args, |param, object| Borrowed::new(object, param.name))?;
        let inputs = || args.iter().flat_map(Value::tensors);
        let names = || definition.outputs_for(&args).map(|output| output.name);
        let given = if out.is_none() { None } else { Some(given_outputs(out, names().count())?) };

        let context = match inputs().find_map(|tensor| tensor.torch) {
            Some(torch) => torch.context()?,
            None => opwright::context()?,
        };
        let layouts = args.iter().map(|value| value.map(|tensor| tensor.layout)).collect();
        let given_layouts: Option<Vec<_>> =
            given.as_ref().map(|all| all.iter().map(|one| one.layout).collect());
        let plan = Plan::new(definition, layouts, given_layouts.as_deref(), &context.hardware())?;

        let (outputs, library) = match given {
            Some(given) => (given, Library::Unknown),
            None => {
                let library = inputs().next().map_or(Ok(Library::Unknown), Library::of)?;
                let allocate = |(layout, name)| library.allocate(py, layout, name);
                (plan.outputs().iter().zip(names()).map(allocate).collect::<Result<_>>()?, library)
            }
        };
        let views = definition.params.iter().zip(&args).map(view).collect::<opwright::Result<Vec<_>>>()?;
        let results = outputs.iter().zip(names()).map(|(output, name)| output.view_mut(name));
        let mut results = results.collect::<opwright::Result<Vec<_>>>()?;
        py.detach(|| {
            // Taken, not borrowed: a kernel may call back into Python, which may call another operator.
            let mut workspace = WORKSPACE.take();
            let outcome =
                workspace.fit(&plan).and_then(|bytes| plan.run_values(&context, &views, &mut results, bytes));
            WORKSPACE.set(workspace);
            outcome
        })?;

        let updated =
            definition.params.iter().zip(&args).filter(|(param, _)| matches!(param.kind, Kind::Updated(_)));
        let overwritten = outputs.iter().filter(|_| !out.is_none());
        for tensor in updated.flat_map(|(_, value)| value.tensors()).chain(overwritten) {
            tensor.torch.map_or(Ok(()), |torch| torch.mark_written(&tensor.object))?;
        }
        let mut outputs = outputs.into_iter().map(|output| library.adopt(output));
        Ok(match outputs.len() {
            0 | 1 => outputs.next().unwrap_or_else(|| Ok(py.None().into_bound(py)))?,
            _ => PyTuple::new(py, outputs.collect::<PyResult<Vec<_>>>()?)?.into_any(),
        })
    }
}

fn view<'a>((param, value): (&Param, &'a Value<Borrowed>)) -> opwright::Result<Value<View<'a>>> {
    Ok(match (param.kind, value) {
        (Kind::Updated(_), Value::Tensor(tensor)) => {
            // SAFETY: the view is an argument of this one call and goes nowhere else.
            Value::Tensor(unsafe { tensor.view_mut(param.name)?.into_updated() })
        }
        _ => value.map(Borrowed::view),
    })
}

/// `out=`: a tuple with a tensor for each output, or the only output's tensor.
fn given_outputs<'py>(out: &Bound<'py, PyAny>, count: usize) -> Result<Vec<Borrowed<'py>>> {
    let expected = || format!("a tuple of {count} tensors");
    match argument::items(out) {
        Some(items) if items.len() == count => {
            items.into_iter().map(|item| Borrowed::new(item, "out")).collect()
        }
        Some(items) => Err(Error::new(ErrorKind::Type, "out", expected(), items.len()).into()),
        None if count == 1 => Ok(vec![Borrowed::new(out.clone(), "out")?]),
        None => Err(Failure::wrong_type("out", expected(), out)),
    }
}
