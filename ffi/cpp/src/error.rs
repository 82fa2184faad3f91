//! `cxx` throws an error's text alone, so its kind waits here for the `catch`.

use std::cell::Cell;

use opwright::ErrorKind as Kind;

use crate::bridge::ErrorKind;

/// An error's text.
pub(crate) type Result<T> = std::result::Result<T, String>;

thread_local! {
    static LAST: Cell<ErrorKind> = const { Cell::new(ErrorKind::Internal) };
}

pub(crate) fn last_error_kind() -> ErrorKind {
    LAST.replace(ErrorKind::Internal)
}

/// Runs the body of a bridge function. A panic becomes an error, where `cxx` would abort.
pub(crate) fn guard<T>(body: impl FnOnce() -> opwright::Result<T>) -> Result<T> {
    let note = |error: &opwright::Error| {
        LAST.set(match error.kind() {
            Kind::Missing => ErrorKind::Missing,
            Kind::Type => ErrorKind::Type,
            Kind::Shape => ErrorKind::Shape,
            Kind::Value => ErrorKind::Value,
            Kind::Index => ErrorKind::Index,
            Kind::Overlap => ErrorKind::Overlap,
            Kind::Unsupported => ErrorKind::Unsupported,
            Kind::Memory => ErrorKind::Memory,
            Kind::Communication => ErrorKind::Communication,
            _ => ErrorKind::Internal,
        });
    };
    opwright_abi::catch(|| Ok(body().inspect_err(note)?)).map_err(|failure| failure.message)
}
