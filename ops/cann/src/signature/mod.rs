//! Declaring an operator's parameters once, with each of its entry points as a selection from them.

#[macro_use]
mod macros;
mod arguments;
mod field;
mod version;

pub(crate) use self::arguments::{Given, Source, attribute};
pub(crate) use self::field::{Field, Role};
pub(crate) use self::version::{Version, join};
