//! What stands for a tensor while a program is recorded.

use opwright::{Error, ErrorKind};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::argument;
use crate::error::{Failure, Result};
use crate::program::Program;

/// A tensor of a program that is being recorded. It has no elements, and its methods are views, as torch's are.
#[pyclass(frozen, module = "opwright")]
pub(crate) struct Slot {
    /// The program that it belongs to.
    #[pyo3(get)]
    pub(crate) program: Py<Program>,
    pub(crate) slot: opwright::Slot,
}

impl Slot {
    pub(crate) fn new(program: &Bound<Program>, slot: opwright::Slot) -> Self {
        Self { program: program.clone().unbind(), slot }
    }

    pub(crate) fn read(name: &str, object: &Bound<PyAny>) -> Result<opwright::Slot> {
        Ok(object.cast::<Self>().map_err(|_| Failure::wrong_type(name, "a slot", object))?.get().slot)
    }

    fn view(&self, py: Python, slot: opwright::Result<opwright::Slot>) -> Result<Self> {
        Ok(Self::new(self.program.bind(py), slot?))
    }

    /// A negative one counts from the last.
    fn axis(&self, axis: isize) -> Result<usize> {
        let counted = if axis < 0 { self.slot.rank().checked_add_signed(axis) } else { Some(axis as usize) };
        let refuse = || Error::new(ErrorKind::Index, "axis", format!("one that {} has", *self.slot), axis);
        Ok(counted.ok_or_else(refuse)?)
    }
}

#[pymethods]
impl Slot {
    /// The extent of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.slot.shape())
    }

    /// The name of its dtype, such as "bfloat16".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.slot.dtype().long_name()
    }

    /// The same elements under another shape, in which one extent may be -1. It never copies.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<PyTuple>) -> Result<Self> {
        let nested = shape.iter().next().filter(|_| shape.len() == 1).and_then(|only| argument::items(&only));
        let extents: Vec<isize> = nested.as_ref().unwrap_or(shape).extract()?;
        let known = extents.iter().filter(|&&extent| extent != -1).map(|extent| extent.unsigned_abs());
        let rest = self.slot.len().checked_div(known.clone().fold(1, usize::saturating_mul));
        let is_valid = extents.iter().all(|&extent| extent >= -1) && known.count() + 1 >= extents.len();
        let extent = |&extent: &isize| usize::try_from(extent).ok().or(rest).filter(|_| is_valid);
        let refuse =
            || Error::new(ErrorKind::Shape, "shape", "extents, and at most one -1", format!("{extents:?}"));
        let resolved: Vec<usize> = extents.iter().map(extent).collect::<Option<_>>().ok_or_else(refuse)?;
        self.view(shape.py(), self.slot.reshape(&resolved))
    }

    /// Exchanges two axes.
    fn transpose(&self, py: Python, first: isize, second: isize) -> Result<Self> {
        self.view(py, self.slot.transpose(self.axis(first)?, self.axis(second)?))
    }

    /// Keeps `length` elements of one axis, from `start` on. A negative start counts from the end.
    fn narrow(&self, py: Python, axis: isize, start: isize, length: isize) -> Result<Self> {
        let axis = self.axis(axis)?;
        let origin = if start < 0 { self.slot.shape().get(axis).copied().unwrap_or(0) } else { 0 };
        let range = origin.checked_add_signed(start).zip(usize::try_from(length).ok());
        let got = || format!("{length} elements from {start}");
        let (first, count) =
            range.ok_or_else(|| Error::new(ErrorKind::Index, "range", "one within the axis", got()))?;
        self.view(py, self.slot.slice(axis, first..first.saturating_add(count)))
    }

    /// It always raises. With it, a slot is a tensor to a type checker.
    #[pyo3(signature = (**_options))]
    fn __dlpack__(&self, _options: Option<&Bound<PyDict>>) -> PyResult<()> {
        Err(PyBufferError::new_err("a slot has no elements; only opwright's operators take one"))
    }

    fn __traverse__(&self, visit: PyVisit) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.program)
    }

    fn __repr__(&self) -> String {
        format!("Slot({:?})", self.slot.on(opwright::Device::Cpu))
    }
}
