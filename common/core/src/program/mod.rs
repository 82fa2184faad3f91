//! Sequences of calls that are planned and checked once, and then run as one.
//!
//! | Module | Job |
//! |---|---|
//! | [`slot`] | what stands for a tensor while calls are recorded |
//! | [`recorder`] | planning and checking each call |
//! | [`liveness`] | placing the buffers between calls, so that dead ones are reused |
//! | [`bindings`] | what the tensors of a run are held to |
//! | [`run`] | finding each call's tensors, and calling its kernel |
//! | [`region`] | the one parallel region in which all their loops run |

mod bindings;
mod liveness;
mod recorder;
mod region;
mod run;
mod slot;

use std::fmt;

pub use self::bindings::Bindings;
pub use self::recorder::Recorder;
pub use self::slot::Slot;
use crate::definition::Definition;
use crate::layout::Layout;
use crate::plan::Plan;
use crate::tiling::Hardware;
use crate::view::View;

/// The most parameters and outputs of a recorded call. Running keeps them on the stack.
const MAX_PARAMS: usize = 24;
const MAX_OUTPUTS: usize = 4;

/// A recorded sequence of calls, which a [`Recorder`] makes. It borrows the constants that they read.
///
/// A run allocates nothing and changes nothing in the program, so threads may run it at once, each with its own
/// tensors and workspace.
pub struct Program<'a> {
    hardware: Hardware,
    /// Calls with the same layouts and options share one, which so stays in the processor's caches.
    plans: Vec<Plan>,
    /// For each call, the index of its plan.
    calls: Vec<usize>,
    /// Call by call, where its tensor arguments and then its outputs are.
    places: Vec<Place>,
    constants: Vec<View<'a>>,
    inputs: Vec<Layout>,
    updated: Vec<Layout>,
    outputs: Vec<Layout>,
    /// The workspace holds the buffers, and after them the scratch memory of one call at a time.
    buffer_bytes: usize,
    scratch_bytes: usize,
    /// The threads of its parallel region. With one, each call's loops go to the context's own executor.
    workers: usize,
}

/// Where a tensor's element at index zero is.
#[derive(Clone, Copy)]
struct Place {
    source: Source,
    /// In bytes, from the source's own.
    offset: isize,
}

/// A tensor of a run, by its index among those of its kind.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Constant(u32),
    Input(u32),
    Updated(u32),
    Output(u32),
    Workspace,
}

impl Program<'_> {
    /// What it was planned for.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The operator of each call, in order.
    pub fn calls(&self) -> impl ExactSizeIterator<Item = &'static Definition> {
        self.calls.iter().map(|&plan| self.plans[plan].definition())
    }

    /// The layouts of the tensors that a run reads, in the order of [`Recorder::input`].
    pub fn inputs(&self) -> &[Layout] {
        &self.inputs
    }

    /// The layouts of those that it updates in place, in the order of [`Recorder::updated`].
    pub fn updated(&self) -> &[Layout] {
        &self.updated
    }

    /// The layouts of its results, in the order of [`Recorder::finish`].
    pub fn outputs(&self) -> &[Layout] {
        &self.outputs
    }

    /// The tensors in memory that its calls read.
    #[doc(hidden)]
    pub fn constants(&self) -> &[View<'_>] {
        &self.constants
    }

    /// Bytes of workspace that a run needs, with any alignment and any contents.
    pub fn workspace_size(&self) -> usize {
        self.buffer_bytes + self.scratch_bytes + opwright_simd::CACHE_LINE
    }
}

/// Each distinct plan, with the number of calls that share it.
impl fmt::Display for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "program of {} calls, workspace: {} bytes", self.calls.len(), self.workspace_size())?;
        self.plans.iter().enumerate().try_for_each(|(index, plan)| {
            write!(f, "\n{} x {plan}", self.calls.iter().filter(|&&call| call == index).count())
        })
    }
}

impl fmt::Debug for Program<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
