//! Lets a host whose signal handlers only set a flag, as Python's do, end a wait.

use std::sync::OnceLock;
use std::time::Duration;

use opwright_core::{Error, ErrorKind, Result};

/// The longest that a wait goes without calling [`check`].
pub(crate) const PERIOD: Duration = Duration::from_millis(20);

pub(crate) static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

pub(crate) fn check() -> Result<()> {
    match IS_INTERRUPTED.get() {
        Some(is_interrupted) if is_interrupted() => Err(error()),
        _ => Ok(()),
    }
}

pub(crate) fn error() -> Error {
    Error::new(ErrorKind::Communication, "group", "to wait for the other ranks", "an interrupt")
}
