//! What every operator is made of: tensor views, errors, definitions, plans and executors.
//!
//! An operator is declared once with [`operator!`], which yields a typed Rust call and a
//! [`Definition`] that every other language is generated from. A call then goes through three steps:
//!
//! 1. `host` checks the arguments' [`Layout`]s and infers those of the outputs;
//! 2. `tiling` turns them and a [`Hardware`] description into a [`Tiling`];
//! 3. `kernel` computes on [`View`]s, given a [`Context`] and an [`Arena`] of workspace.
//!
//! A [`Plan`] is the result of the first two, and can run the third any number of times. A [`Program`] is a
//! sequence of plans, with the buffers between them.
//!
//! ```
//! use opwright_core::{DType, Tensor};
//!
//! let matrix = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?;
//! let transposed = matrix.view().transpose(0, 1)?;
//! assert_eq!(transposed.layout().strides(), [1, 3]);
//! assert_eq!(transposed.to_tensor()?.as_slice::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
//! assert_eq!(matrix.cast(DType::Bf16)?.layout().to_string(), "bf16[2, 3]");
//! # Ok::<(), opwright_core::Error>(())
//! ```

mod attempt;
mod caches;
mod context;
mod definition;
mod dtype;
mod error;
pub mod expect;
pub mod gpu;
mod indices;
mod layout;
mod macros;
mod memory;
pub mod npu;
mod overlap;
mod param;
mod plan;
mod program;
pub mod reference;
mod report;
mod sample;
mod strided;
mod tensor;
mod tiling;
mod value;
mod view;
mod workspace;

#[doc(hidden)]
pub use attempt::{Attempt, Membership, Peers};
pub use context::{Claims, Context, Executor, Serial};
#[doc(hidden)]
pub use definition::Steps;
pub use definition::{Definition, EntryPoint, Spelling};
pub use dtype::{DType, Device, Element};
pub use error::{Error, ErrorKind, Result};
pub use indices::Indices;
pub use layout::{Layout, MAX_RANK};
pub use memory::advise_huge_pages;
pub use opwright_simd::{Isa, IsaError, Token, bf16, f16};
pub use param::{Accepts, FLOAT, INDEX, Kind, Output, Param, Placeholders, WEIGHT};
pub use plan::{Call, Plan};
pub use program::{Bindings, Program, Recorder, Slot};
pub use sample::Draw;
#[doc(hidden)]
pub use strided::StridedRowMut;
pub use tensor::Tensor;
pub use tiling::{Hardware, Phase, Split, Tiling, Work};
pub use value::{Attribute, Field, Handle, Operand, Value};
pub use view::{RowsMut, View, ViewMut};
pub use workspace::{Arena, Region, Slots, SlotsRegion, Workspace, WorkspaceLayout};
