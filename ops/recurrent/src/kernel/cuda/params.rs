//! The kernels' parameters. The C++ header is generated from this file.

use opwright_core::gpu::{Report, Rows};

pub(crate) const CHECK_THREADS: u32 = 512;
/// The size of a `Sequence` of `batch.cuh`.
pub(crate) const SEQUENCE_WORDS: u32 = 5;
/// A thread of the convolution has one channel.
pub(crate) const CONV_THREADS: u32 = 128;
/// Its tokens, unless the call decodes.
pub(crate) const CONV_TOKENS: u32 = 16;
pub(crate) const SCAN_THREADS: u32 = 128;
/// The output features of one block of a scan.
pub(crate) const SCAN_FEATURES: u32 = 32;
/// The greatest *depth*, which is Dk or N, for a scan's first variant. Each further variant doubles it.
pub(crate) const SCAN_DEPTH: u32 = 64;
pub(crate) const SCAN_VARIANTS: u32 = 3;

/// A tensor of floats with up to four axes.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Strided {
    /// The address of the element at index zero, or 0 for an argument that is absent.
    pub(crate) data: u64,
    /// In bytes, outermost first.
    pub(crate) strides: [i64; 4],
    pub(crate) dtype: u32,
}

/// An argument that names slots.
#[repr(C)]
pub(crate) struct SlotList {
    pub(crate) slots: Rows,
    pub(crate) out_of_range: Report,
    pub(crate) written_by_another: Report,
}

#[repr(C)]
pub(crate) struct BatchParams {
    pub(crate) ends: Rows,
    pub(crate) bad_end: Report,
    pub(crate) initial_slots: SlotList,
    pub(crate) final_slots: SlotList,
    pub(crate) token_slots: SlotList,
    /// The address of the sequences that `check.cu` finds, or 0 if it is not launched.
    pub(crate) checked: u64,
    /// The address of that kernel's scratch memory: a word for each slot.
    pub(crate) writers: u64,
    pub(crate) sequences: u32,
    pub(crate) tokens: u32,
    pub(crate) slots: u32,
    /// Empty `ends` may have no address.
    pub(crate) has_ends: bool,
}

#[repr(C)]
pub(crate) struct ConvParams {
    pub(crate) batch: BatchParams,
    pub(crate) x: Strided,
    pub(crate) weight: Strided,
    pub(crate) bias: Strided,
    pub(crate) states: Strided,
    pub(crate) out: Strided,
    pub(crate) channels: u32,
    pub(crate) taps: i32,
    /// The inputs in a state.
    pub(crate) history: i32,
    /// A `Nonlinearity` of `activations.cuh`.
    pub(crate) activation: u32,
}

#[repr(C)]
pub(crate) struct ScanParams {
    pub(crate) batch: BatchParams,
    pub(crate) states: Strided,
    /// The input that has the output's shape: v or x.
    pub(crate) values: Strided,
    pub(crate) out: Strided,
    pub(crate) heads: u32,
    /// How many heads share a head of q and k, or a group of b and c.
    pub(crate) heads_of_group: u32,
    pub(crate) features: i32,
    pub(crate) depth: i32,
}

#[repr(C)]
pub(crate) struct DeltaRuleParams {
    pub(crate) scan: ScanParams,
    pub(crate) q: Strided,
    pub(crate) k: Strided,
    pub(crate) g: Strided,
    pub(crate) beta: Strided,
    pub(crate) scale: f32,
    pub(crate) normalize: bool,
    /// Whether g has a number for each row of the state.
    pub(crate) decays_by_row: bool,
}

#[repr(C)]
pub(crate) struct Mamba2Params {
    pub(crate) scan: ScanParams,
    pub(crate) dt: Strided,
    pub(crate) a_log: Strided,
    pub(crate) b: Strided,
    pub(crate) c: Strided,
    pub(crate) d: Strided,
    pub(crate) dt_bias: Strided,
    pub(crate) dt_min: f32,
    pub(crate) dt_max: f32,
}
