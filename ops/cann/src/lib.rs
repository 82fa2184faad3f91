//! CANN's operator signatures, lowered onto the native operators.
//!
//! This is an independent implementation of that interface, and nothing native depends on it.
//!
//! | Module | Job |
//! |---|---|
//! | `signature` | one list of parameters for all the versions of an operator |
//! | `host` | the signatures, and for each operator one function that checks and lowers it |
//! | `upstream` | which of CANN's operators each entry point belongs to |
//! | `lowering` | the steps that such a function is written with |
//! | `reference` | the formulas in `f64`, and the sample cases |
//!
//! There are no typed Rust calls: the native operators are the ones to use from Rust.
//! A [`Definition`] takes the C function's parameters in order, the outputs among them.
//!
//! ```
//! use opwright_core::{Context, DType, Serial, Tensor, Value};
//!
//! let add = cann::DEFINITIONS.iter().find(|definition| definition.name == "aclnnAddExample").unwrap();
//! let x = || Tensor::from_slice(&[1i32, 2], &[2]);
//! let mut args = [x()?, x()?, Tensor::zeros(DType::I32, &[2])?].map(Value::Tensor);
//! // SAFETY: the views go to this call alone.
//! add.call(&Context::new(&Serial)?, &unsafe { add.lend(&mut args) })?;
//! assert_eq!(args[2].tensors()[0].as_slice::<i32>()?, [2, 4]);
//! # Ok::<(), opwright_core::Error>(())
//! ```

#[macro_use]
mod signature;
#[macro_use]
mod lowering;
#[macro_use]
mod upstream;
#[forbid(unsafe_code)]
mod host;
#[forbid(unsafe_code)]
mod reference;

use opwright_core::Definition;

#[doc(hidden)]
pub use self::upstream::{Coverage, Upstream};

/// The operators of ops-transformer and Add, family by family.
#[doc(hidden)]
pub const UPSTREAM: &[&[Upstream]] = &[
    host::add::OPERATORS,
    host::moe::OPERATORS,
    host::matmul::OPERATORS,
    host::attention::OPERATORS,
    host::mla::OPERATORS,
    host::nsa::OPERATORS,
    host::rotary::OPERATORS,
    host::mc2::OPERATORS,
];

/// The operators of this family.
pub static DEFINITIONS: &[&Definition] = &upstream::entry_points::<{ upstream::count(UPSTREAM) }>(UPSTREAM);
