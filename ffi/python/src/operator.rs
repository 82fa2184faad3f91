//! One operator, called with a tuple of arguments.

use opwright::cuda::Stream;
use opwright::{DType, Definition, Draw, Error, ErrorKind, Kind, Layout, Param, Value, View, ViewMut};
use opwright_core::Attribute;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, intern};

use crate::array::Array;
use crate::error::{Failure, Result};
use crate::plans::Kept;
use crate::program::{Program, Slot, is_invariant};
use crate::tensor::{self, Library, Owner};
use crate::torch::Torch;
use crate::{argument, cuda};

/// A native operator. Its methods take one argument for each parameter, in order.
#[pyclass(frozen, module = "opwright._native")]
pub(crate) struct Operator(pub(crate) &'static Definition);

/// A shape and the name of a dtype.
type Outline = (Vec<usize>, String);

/// Who makes a call.
#[derive(Clone, Copy, PartialEq)]
enum Caller {
    User,
    /// torch's dispatcher, which has told the profiler itself.
    Dispatcher,
}

#[pymethods]
impl Operator {
    /// The name of each parameter, and what it takes: "read" or "written" tensors, a "float", a "dtype", a
    /// "group", or an "option".
    #[getter]
    fn parameters(&self) -> Vec<(&'static str, &'static str)> {
        let role = |kind| match kind {
            Kind::Tensor(_) | Kind::Tensors(_) => "read",
            Kind::Updated(_) => "written",
            Kind::Float => "float",
            DType::KIND => "dtype",
            Kind::Handle(_) => "group",
            _ => "option",
        };
        self.0.params.iter().map(|param| (param.name, role(param.kind))).collect()
    }

    /// Checks another library's tensor, and gives one that `torch.from_dlpack` may take in its place.
    fn for_torch<'py>(
        &self,
        tensor: Bound<'py, PyAny>,
        parameter: &str,
        is_written: bool,
    ) -> Result<Bound<'py, PyAny>> {
        tensor::for_torch(tensor, parameter, is_written).map_err(|failure| self.own(failure))
    }

    /// Runs or records it, or returns `NotImplemented` if the call has to go through torch's dispatcher.
    fn try_run<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        let py = args.py();
        if let Some(slot) = first_slot(args, out) {
            let record = |args: Vec<_>| Program::record_call(slot.get().program.bind(py), self.0, &args, out);
            return self
                .read(args, |_, object| Ok(object))
                .and_then(record)
                .map_err(|failure| self.own(failure));
        }
        let recording = Torch::attached().map_or(Ok(false), |torch| torch.records_gradients(py))?;
        let is_set = |tensor: &Bound<PyAny>, flag| tensor.getattr(flag)?.is_truthy();
        let needs_dispatcher = self.any_torch_tensor(args, out, |torch, tensor| {
            Ok(torch.is_subclass(tensor) || recording && is_set(tensor, intern!(py, "requires_grad"))?)
        })?;
        if !needs_dispatcher {
            // A meta tensor cannot be borrowed, so only a failed call need look for one.
            let result = self.run(args, out);
            if result.is_ok()
                || !self.any_torch_tensor(args, out, |_, tensor| is_set(tensor, intern!(py, "is_meta")))?
            {
                return result;
            }
        }
        // The dispatcher would refuse these with a `RuntimeError`.
        let is_tensor = |param: &Param, object: Bound<PyAny>| match object.hasattr("__dlpack__")? {
            true => Ok(()),
            false => Err(Failure::wrong_type(param.name, param.kind, &object)),
        };
        self.read(args, is_tensor).map_err(|failure| self.own(failure))?;
        Ok(py.NotImplemented().into_bound(py))
    }

    /// Runs it on the tensors' memory, whatever their classes and gradients.
    fn run<'py>(&self, args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
        self.call(args, out, Caller::User).map_err(|failure| self.own(failure))
    }

    /// As `run`, for the kernel of the torch operator.
    fn run_as_kernel<'py>(&self, args: &Bound<'py, PyTuple>) -> Result<Bound<'py, PyAny>> {
        let out = args.py().None().into_bound(args.py());
        self.call(args, &out, Caller::Dispatcher).map_err(|failure| self.own(failure))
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
        mut tensor: impl FnMut(&Param, Bound<'py, PyAny>) -> Result<T>,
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

    fn any_torch_tensor(
        &self,
        args: &Bound<PyTuple>,
        out: &Bound<PyAny>,
        test: impl Fn(&Torch, &Bound<PyAny>) -> PyResult<bool>,
    ) -> PyResult<bool> {
        let passes = |object: &Bound<PyAny>| Torch::of(object).map_or(Ok(false), |torch| test(torch, object));
        let operands = self
            .0
            .params
            .iter()
            .zip(args.iter_borrowed())
            .filter(|(param, _)| param.kind.accepts().is_some());
        for object in
            operands.map(|(_, object)| object).chain([out.as_borrowed()]).filter(|object| !object.is_none())
        {
            if passes(&object)? {
                return Ok(true);
            }
            for item in argument::items(&object).into_iter().flatten() {
                if passes(&item)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn call<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
        caller: Caller,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, definition) = (args.py(), self.0);
        let _event = match Torch::attached() {
            Some(torch) if caller != Caller::Dispatcher => torch.profile(py, definition.name)?,
            _ => None,
        };
        // The views' owners. They outlive every use of the views.
        let mut inputs: Vec<Owner> = Vec::with_capacity(args.len());
        let mut outputs: Vec<Owner> = Vec::with_capacity(definition.outputs.len());
        let mut results: Vec<ViewMut> = Vec::with_capacity(definition.outputs.len());
        let views: Vec<Value<View>> = self.read(args, |param, object| match param.kind {
            Kind::Updated(_) => {
                // SAFETY: the view is an argument of this one call, and goes nowhere else.
                let view = unsafe { tensor::borrow_mut(object, param.name, &mut inputs)?.into_updated() };
                inputs.last().map_or(Ok(()), |owner| owner.check_not_frozen(param.name))?;
                Ok(view)
            }
            // SAFETY: `inputs` lasts until the call is over.
            _ => unsafe { tensor::borrow(object, param.name, &mut inputs) },
        })?;
        let names = || definition.outputs_for(&views).map(|output| output.name);
        let given = !out.is_none();
        if given {
            for object in given_outputs(out, names().count())? {
                // SAFETY: `outputs` lasts until the call is over.
                results.push(unsafe { tensor::borrow_mut(object, "out", &mut outputs) }?);
            }
            outputs.iter().try_for_each(|owner| owner.check_not_frozen("out"))?;
        }
        let context =
            inputs.iter().find_map(|input| input.torch).map_or_else(opwright::context, Torch::context)?;
        let stream = cuda::stream_of(&views, &inputs)?;
        let hardware =
            stream.as_ref().map_or_else(|| context.invariant(is_invariant()).hardware(), Stream::hardware);
        let library = match inputs.first() {
            Some(first) if !given => Library::of(first, hardware.device())?,
            _ => Library::Unknown,
        };

        Kept::with(|kept| -> Result<()> {
            let (plan, workspace) = kept.plan(definition, &views, given.then_some(&results), &hardware)?;
            for (layout, name) in plan.outputs().iter().zip(names()).filter(|_| !given) {
                // SAFETY: `outputs` lasts until the call is over.
                results.push(unsafe { library.allocate(py, layout, name, &mut outputs) }?);
            }
            if let Some(stream) = &stream {
                return cuda::enqueue(plan, stream, &views, &mut results, &inputs[0]);
            }
            Ok(py.detach(|| plan.run_in(&context, &views, &mut results, workspace))?)
        })?;

        inputs.iter().filter(|owner| owner.is_written).try_for_each(|owner| owner.finish_writing())?;
        outputs.iter().filter(|_| given).try_for_each(|owner| owner.finish_writing())?;
        returned(py, outputs.into_iter().map(|output| library.adopt(output)))
    }
}

/// One among the arguments or the outputs makes a call a recorded one.
fn first_slot<'py>(args: &Bound<'py, PyTuple>, out: &Bound<'py, PyAny>) -> Option<Bound<'py, Slot>> {
    let as_slot = |object: &Bound<'py, PyAny>| object.cast_exact::<Slot>().ok().cloned();
    let among = |objects: &Bound<'py, PyTuple>| objects.iter_borrowed().find_map(|object| as_slot(&object));
    among(args)
        .or_else(|| if out.is_none() { None } else { as_slot(out).or_else(|| among(&argument::items(out)?)) })
}

/// What a call returns: its one result, a tuple of several, or `None`.
pub(crate) fn returned<'py>(
    py: Python<'py>,
    mut results: impl ExactSizeIterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> Result<Bound<'py, PyAny>> {
    Ok(match results.len() {
        0 | 1 => results.next().unwrap_or_else(|| Ok(py.None().into_bound(py)))?,
        _ => PyTuple::new(py, results.collect::<PyResult<Vec<_>>>()?)?.into_any(),
    })
}

/// `out=`: a tuple with a tensor for each output, or the only output's tensor.
pub(crate) fn given_outputs<'py>(out: &Bound<'py, PyAny>, count: usize) -> Result<Bound<'py, PyTuple>> {
    let expected = || format!("a tuple of {count} tensors");
    match argument::items(out) {
        Some(items) if items.len() == count => Ok(items),
        Some(items) => Err(Error::new(ErrorKind::Type, "out", expected(), items.len()).into()),
        None if count == 1 => Ok(PyTuple::new(out.py(), [out])?),
        None => Err(Failure::wrong_type("out", expected(), out)),
    }
}
