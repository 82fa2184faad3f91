//! What a lowering is written with.
//!
//! A lowering is one function that checks its arguments and names its [`Steps`]. It is called to plan a
//! call and again to run it, and names the same steps each time. Only within a step, and so only
//! while it runs, does an [`Operand`] have contents.

#[macro_use]
mod native;
mod numbers;
mod operand;
mod steps;

pub(crate) use self::native::Argument;
pub(crate) use self::numbers::{Numbers, Row};
pub(crate) use self::operand::{List, Operand};
pub(crate) use self::steps::{Program, Steps};
