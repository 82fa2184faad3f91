//! Python objects as the values of parameters, and back.

use opwright::{DType, Error, ErrorKind, Kind, Param, Value};
use opwright_core::Attribute;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyList, PyString, PyTuple};

use crate::error::{Failure, Result};
use crate::torch::Torch;

/// The base of the opaque objects that operators take, such as a group of ranks.
#[pyclass(frozen, subclass, module = "opwright._native")]
pub(crate) struct Handle(pub(crate) opwright::Handle);

/// The items of a list or a tuple. Other sequences do not count, since a tensor is one.
pub(crate) fn items<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyTuple>> {
    object.cast::<PyTuple>().cloned().or_else(|_| object.cast::<PyList>().map(PyListMethods::to_tuple)).ok()
}

/// Reads `object` as `param` takes it. `tensor` reads each tensor.
#[inline]
pub(crate) fn read<'py, T>(
    param: &Param,
    object: Bound<'py, PyAny>,
    mut tensor: impl FnMut(Bound<'py, PyAny>) -> Result<T>,
) -> Result<Value<T>> {
    if object.is_none() {
        return Ok(Value::Absent);
    }
    let wrong = |object: &Bound<PyAny>| Failure::wrong_type(param.name, param.kind, object);
    let unreadable = |error: PyErr, object: &Bound<PyAny>| {
        if error.is_instance_of::<PyOverflowError>(object.py()) {
            Error::new(ErrorKind::Value, param.name, param.kind, "one that does not fit 64 bits").into()
        } else {
            wrong(object)
        }
    };
    let int = |object: Bound<PyAny>| object.extract().map_err(|error| unreadable(error, &object));
    let list = || items(&object).ok_or_else(|| wrong(&object));
    Ok(match param.kind {
        kind if kind.is_list() => Value::Tensors(list()?.into_iter().map(tensor).collect::<Result<_>>()?),
        Kind::Tensor(_) | Kind::Updated(_) => Value::Tensor(tensor(object)?),
        Kind::Scalar if object.is_instance_of::<PyBool>() => Value::Bool(object.extract()?),
        Kind::Scalar if object.hasattr("__index__")? => Value::Int(int(object)?),
        Kind::Int | Kind::Count => Value::Int(int(object)?),
        Kind::Ints => Value::Ints(list()?.into_iter().map(int).collect::<Result<_>>()?),
        // A tensor of one element would convert, and leave its gradient behind.
        Kind::Float | Kind::Scalar if Torch::of(&object).is_none() => {
            Value::Float(object.extract().map_err(|error| unreadable(error, &object))?)
        }
        Kind::Bool => Value::Bool(object.extract().map_err(|_| wrong(&object))?),
        DType::KIND => param.choice(&dtype_name(&object)?)?,
        Kind::Choice(_) => {
            param.choice(&object.cast::<PyString>().map_err(|_| wrong(&object))?.to_string_lossy())?
        }
        Kind::Handle(_) => {
            Value::Handle(object.cast::<Handle>().map_err(|_| wrong(&object))?.get().0.clone())
        }
        _ => return Err(wrong(&object)),
    })
}

/// torch's and NumPy's dtypes print as their names, and NumPy's scalar types have them.
pub(crate) fn dtype_name(object: &Bound<PyAny>) -> PyResult<String> {
    // Python's `float` is f64 to torch and NumPy, though the word is f32.
    if object.is(object.py().get_type::<PyFloat>()) {
        return Ok("float64".into());
    }
    Ok(object.getattr_opt("__name__")?.as_ref().unwrap_or(object).str()?.to_string_lossy().into())
}

/// The inverse of [`read`].
pub(crate) fn write<'py, T>(
    py: Python<'py>,
    value: &Value<T>,
    tensor: impl Fn(&T) -> Result<Bound<'py, PyAny>>,
) -> Result<Bound<'py, PyAny>> {
    Ok(match value {
        Value::Tensor(one) => tensor(one)?,
        Value::Tensors(all) => all.iter().map(tensor).collect::<Result<Vec<_>>>()?.into_bound_py_any(py)?,
        Value::Int(int) => int.into_bound_py_any(py)?,
        Value::Ints(ints) => ints.to_vec().into_bound_py_any(py)?,
        Value::Float(float) => float.into_bound_py_any(py)?,
        Value::Bool(flag) => flag.into_bound_py_any(py)?,
        Value::Choice(name) => name.into_bound_py_any(py)?,
        Value::Handle(handle) => Handle(handle.clone()).into_bound_py_any(py)?,
        _ => py.None().into_bound(py),
    })
}
