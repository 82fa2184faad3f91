//! Attention for training.
//!
//! | Module | Job |
//! |---|---|
//! | [`forward`], [`backward`] | each pass's entry points |
//! | [`problem`] | checking what both are given, and describing it to the kernels |
//! | [`pse`] | the bias in its three forms |

pub(crate) mod backward;
pub(crate) mod forward;
mod problem;
mod pse;

use opwright_core::DType::{Bool, U8};
use opwright_core::{Accepts, choice};

use crate::host::or_empty;

const BITS: Accepts = Accepts::dtypes(&[U8]);
const MASK: Accepts = or_empty(Accepts::dtypes(&[Bool, U8]));

choice! {
    /// The order of the axes in training.
    #[allow(missing_docs, reason = "each names its axes")]
    pub enum TrainingLayout {
        Bsh = "BSH",
        Sbh = "SBH",
        Bsnd = "BSND",
        Bnsd = "BNSD",
        Tnd = "TND",
    }
}

choice! {
    /// The order of the statistics of packed sequences.
    pub enum StatisticsLayout {
        /// A block `[N, Sq, 8]` for each sequence.
        Blocks = "",
        /// `[T, N, 8]`.
        SameAsInput = "same_as_input",
    }
}

/// The arguments that both passes take. The forward pass's parameters say what each is.
pub(crate) struct Training<'l, T> {
    pub(crate) q: T,
    pub(crate) k: T,
    pub(crate) v: T,
    pub(crate) pse: Option<T>,
    pub(crate) drop_mask: Option<T>,
    pub(crate) mask: Option<T>,
    pub(crate) prefix: Option<&'l [i64]>,
    pub(crate) q_ends: Option<&'l [i64]>,
    pub(crate) kv_ends: Option<&'l [i64]>,
    pub(crate) q_start: Option<&'l [i64]>,
    pub(crate) kv_start: Option<&'l [i64]>,
    pub(crate) scale: f64,
    pub(crate) keep: f64,
    pub(crate) pre: i64,
    pub(crate) next: i64,
    pub(crate) heads: usize,
    pub(crate) layout: TrainingLayout,
    pub(crate) mode: usize,
    pub(crate) pse_type: usize,
    pub(crate) statistics_layout: StatisticsLayout,
}

/// The [`Training`] among the arguments of either pass.
macro_rules! training {
    ($args:ident) => {
        $crate::host::attention::training::Training {
            q: $args.q,
            k: $args.k,
            v: $args.v,
            pse: $args.pse,
            drop_mask: $args.drop_mask,
            mask: $args.mask,
            prefix: $args.prefix.as_deref(),
            q_ends: $args.q_ends.as_deref(),
            kv_ends: $args.kv_ends.as_deref(),
            q_start: $args.q_start.as_deref(),
            kv_start: $args.kv_start.as_deref(),
            scale: $args.scale,
            keep: $args.keep,
            pre: $args.pre,
            next: $args.next,
            heads: $args.heads,
            layout: $args.layout,
            mode: $args.mode,
            pse_type: $args.pse_type,
            statistics_layout: $args.statistics_layout,
        }
    };
}
pub(crate) use training;
