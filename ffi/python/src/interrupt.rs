//! Carries an exception, such as Ctrl-C's, out of a native wait for other ranks.

use std::cell::Cell;

use pyo3::prelude::*;

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Returns whether one of them has raised.
pub(crate) fn run_signal_handlers() -> bool {
    Python::try_attach(|py| py.check_signals().map_err(keep).is_err()).unwrap_or(false)
}

/// Keeps an exception until the wait that it ends has failed.
pub(crate) fn keep(exception: PyErr) {
    RAISED.set(Some(exception));
}

pub(crate) fn take() -> Option<PyErr> {
    RAISED.take()
}
