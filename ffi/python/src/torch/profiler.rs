//! Events for `torch.profiler`, which sees only what goes through the dispatcher.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub(super) struct Profiler {
    /// The globals of `torch.autograd.profiler`, one of which tells whether any profiler is on.
    globals: Py<PyDict>,
    event: Py<PyAny>,
}

impl Profiler {
    pub(super) fn find(torch: &Bound<PyModule>) -> PyResult<Self> {
        let module = torch.getattr("autograd")?.getattr("profiler")?.cast_into::<PyModule>()?;
        let event = torch.getattr("_C")?.getattr("_profiler")?.getattr("_RecordFunctionFast")?;
        Ok(Self { globals: module.dict().unbind(), event: event.unbind() })
    }

    /// Starts an event with the name of the torch operator, if a profiler is on.
    #[inline]
    pub(super) fn start<'py>(&self, py: Python<'py>, operator: &str) -> PyResult<Option<Event<'py>>> {
        let flag = self.globals.bind(py).get_item(intern!(py, "_is_profiler_enabled"))?;
        if !flag.map_or(Ok(false), |flag| flag.is_truthy())? {
            return Ok(None);
        }
        let event = self.event.bind(py).call1((format!("opwright::{operator}"),))?;
        event.call_method0(intern!(py, "__enter__"))?;
        Ok(Some(Event(event)))
    }
}

/// Ends when it is dropped.
pub(crate) struct Event<'py>(Bound<'py, PyAny>);

impl Drop for Event<'_> {
    fn drop(&mut self) {
        let py = self.0.py();
        if let Err(error) = self.0.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None())) {
            error.write_unraisable(py, Some(&self.0));
        }
    }
}
