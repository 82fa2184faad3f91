//! Fast transformer operators. Each family is a cargo feature, and all are on by default.
//!
//! A function takes an operator's required arguments, methods set its options, and `run` plans,
//! allocates and computes:
//!
//! ```
//! use opwright::{Tensor, rms_norm};
//!
//! let cpu = opwright::context()?;
//! let x = Tensor::from_slice(&[3.0f32, -3.0], &[1, 2])?;
//! let weight = Tensor::from_slice(&[1.0f32, 2.0], &[2])?;
//! let y = rms_norm(&x, &weight).eps(7.0).run(&cpu)?;
//! assert_eq!(y.as_slice::<f32>()?, [0.75, -1.5]);
//!
//! // An engine plans once and owns all memory. Running a plan allocates nothing.
//! let plan = rms_norm(&x, &weight).plan(&cpu.hardware(), None)?;
//! let (mut y, mut workspace) = (y, vec![0; plan.workspace_size()]);
//! plan.run(&cpu, rms_norm(&x, &weight), [y.view_mut()], &mut workspace)?;
//! # Ok::<(), opwright::Error>(())
//! ```
//!
//! `record` adds a call to a [`Program`] instead, which runs many calls as one:
//!
//! ```
//! use opwright::{Bindings, DType, Recorder, Tensor, add};
//!
//! let cpu = opwright::context()?;
//! let x = Tensor::from_slice(&[1.0f32, 2.0], &[2])?;
//! let mut recorder = Recorder::new(&cpu.hardware())?;
//! let slot = recorder.input(x.layout())?;
//! let doubled = add(slot, slot).record(&mut recorder)?;
//! let tripled = add(doubled, slot).record(&mut recorder)?;
//! let program = recorder.finish(&[tripled])?;
//!
//! let mut y = Tensor::zeros(DType::F32, &[2])?;
//! let bindings = Bindings { inputs: &[x.view()], updated: &mut [], outputs: &mut [y.view_mut()] };
//! program.run(&cpu, bindings, &mut vec![0; program.workspace_size()])?;
//! assert_eq!(y.as_slice::<f32>()?, [3.0, 6.0]);
//! # Ok::<(), opwright::Error>(())
//! ```

pub mod check;

#[doc(hidden)]
pub use opwright_core::Attempt;
pub use opwright_core::reference::Expected;
pub use opwright_core::{
    Accepts, Bindings, Call, Context, DType, Definition, Device, Draw, Element, EntryPoint, Error, ErrorKind,
    Executor, Handle, Hardware, Isa, IsaError, Kind, Layout, MAX_RANK, Output, Param, Phase, Placeholders,
    Plan, Program, Recorder, Result, Serial, Slot, Spelling, Split, Tensor, Token, Value, View, ViewMut,
    Workspace, bf16, f16,
};
pub use opwright_pool::{Pool, context};

/// Running on a GPU. It needs the feature `cuda`; planning for one does not.
pub mod cuda {
    pub use opwright_core::gpu::Gpu;
    pub use opwright_device::{Card, DeviceTensor, Runtime, Stream};
}

/// Planning for an Ascend NPU, and running on one with the kernels that `packaging --soc` builds.
pub mod ascend {
    pub use opwright_core::npu::{Npu, Soc, Support};
    pub use opwright_device::ascend::{Allocation, Card, Stream};
}

#[allow(hidden_glob_reexports, reason = "it shadows each family's own, which is only for other families")]
mod variants {}

macro_rules! families {
    ($($feature:literal => $family:ident),+ $(,)?) => {
        $(
            #[cfg(feature = $feature)]
            #[allow(unused_imports, reason = "`cann` has no typed calls")]
            pub use ::$family::*;
        )+

        #[allow(hidden_glob_reexports, reason = "it shadows each family's own")]
        static DEFINITIONS: &[&[&Definition]] = &[$(#[cfg(feature = $feature)] ::$family::DEFINITIONS),+];
    };
}
families! {
    "add" => add,
    "gmm" => gmm,
    "ffn" => ffn,
    "moe" => moe,
    "attention" => attention,
    "posembedding" => posembedding,
    "sampling" => sampling,
    "recurrent" => recurrent,
    "mc2" => mc2,
    "cann" => cann,
}

/// Every operator in this build, family by family.
pub fn definitions() -> impl Iterator<Item = &'static Definition> {
    DEFINITIONS.iter().copied().flatten().copied().filter(ships)
}

/// The operator with exactly this name, if this build has it.
pub fn find(name: &str) -> Option<&'static Definition> {
    DEFINITIONS.iter().copied().flatten().copied().find(|definition| definition.name == name).filter(ships)
}

/// `packaging` names the operators of a bundle, which may be only some of a family.
fn ships(definition: &&Definition) -> bool {
    option_env!("OPWRIGHT_OPS").is_none_or(|names| names.split(',').any(|name| name == definition.name))
}
