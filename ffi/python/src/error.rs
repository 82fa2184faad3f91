//! opwright's errors as Python exceptions.

use opwright::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::interrupt;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Either side's error, so that `?` takes both.
pub(crate) enum Failure {
    Native(Error),
    Python(PyErr),
}

impl Failure {
    /// `object` is not the sort of thing that `argument` takes.
    #[cold]
    pub(crate) fn wrong_type(
        argument: &str,
        expected: impl std::fmt::Display,
        object: &Bound<PyAny>,
    ) -> Self {
        match object.get_type().name() {
            Ok(name) => Error::new(ErrorKind::Type, argument, expected, name).into(),
            Err(error) => error.into(),
        }
    }

    /// Amends an error of ours, and leaves an exception as it was raised.
    pub(crate) fn amend(self, change: impl FnOnce(Error) -> Error) -> Self {
        if let Self::Native(error) = self { Self::Native(change(error)) } else { self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Native(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Native(error) => match error.kind() {
                ErrorKind::Missing | ErrorKind::Type => PyTypeError::new_err(error.to_string()),
                ErrorKind::Memory => PyMemoryError::new_err(error.to_string()),
                ErrorKind::Communication | ErrorKind::Device => {
                    interrupt::take().unwrap_or_else(|| PyRuntimeError::new_err(error.to_string()))
                }
                _ => PyValueError::new_err(error.to_string()),
            },
        }
    }
}
