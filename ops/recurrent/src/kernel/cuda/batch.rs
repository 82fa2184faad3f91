//! A batch as kernels take it, and the launch of `check.cu`.

use opwright_core::gpu::Launcher;
use opwright_core::{DType, Result, View, kernel};

use super::params::{BatchParams, SlotList};
use crate::host::batch::Batch;
use crate::tiling::cuda::RecurrentTiling;

/// What is expected of an argument that names slots: that they are in range, and that they do not conflict.
type Expectations = [[&'static str; 2]; 2];

const fn expectations(argument: &'static str) -> Expectations {
    [[argument, "a slot of the states, or -1"], [argument, "slots that no other sequence writes"]]
}

static FINAL_SLOTS: Expectations = expectations("slots");
static INITIAL_SLOTS: Expectations = expectations("initial_slots");
static TOKEN_SLOTS: Expectations = expectations("token_slots");
static BAD_END: [&str; 2] = ["ends", "ends that do not fall, within the tokens"];

impl Batch<View<'_>> {
    /// Launches the check of the batch, if it needs one, and returns what later kernels find its sequences by.
    pub(super) fn check_on_gpu(
        &self,
        tokens: usize,
        states: &View,
        tiling: &RecurrentTiling,
        launcher: &Launcher,
    ) -> Result<BatchParams> {
        let list = |slots: Option<View>, [in_range, unshared]: &'static Expectations| SlotList {
            slots: (&slots).into(),
            out_of_range: launcher.report(in_range),
            written_by_another: launcher.report(unshared),
        };
        let final_slots = || list(Some(self.slots), &FINAL_SLOTS);
        let check = tiling.check.as_ref();
        let params = BatchParams {
            ends: (&self.ends).into(),
            bad_end: launcher.report(&BAD_END),
            initial_slots: if self.initial_slots.is_some() {
                list(self.initial_slots, &INITIAL_SLOTS)
            } else {
                final_slots()
            },
            final_slots: final_slots(),
            token_slots: list(self.token_slots, &TOKEN_SLOTS),
            checked: check.map_or(0, |check| launcher.address(check.sequences)),
            writers: check.map_or(0, |check| launcher.address(check.writers)),
            has_ends: self.ends.is_some(),
            sequences: self.slots.len() as u32,
            tokens: tokens as u32,
            slots: states.shape()[0] as u32,
        };
        if let Some(check) = check {
            // SAFETY: the lists have these lengths, the workspace has room for each sequence, the spare one and each
            // slot, and the kernel follows no entry that is out of range.
            unsafe { launcher.launch(kernel!(check_batch), DType::I32, check.grid, &params) }?;
        }
        Ok(params)
    }
}
