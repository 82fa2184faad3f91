//! A batch whose lengths and slots have been checked.

use std::ops::Range;

use opwright_core::{Error, ErrorKind, Indices, Result, View, ViewMut, ensure, with_float};

use crate::host::batch::Batch;
use crate::tiling::SlotUse;

/// The arguments that name slots, in the order in which the uses of one slot are sorted.
const ARGUMENTS: [&str; 3] = ["slots", "token_slots", "initial_slots"];
const FINAL: usize = 0;
const AFTER_TOKEN: usize = 1;
const INITIAL: usize = 2;

/// Every slot is in range, no two sequences share a token, and a slot that one writes is its alone.
pub(super) struct Sequences<'a> {
    batch: Batch<View<'a>>,
    /// The tokens that belong to a sequence.
    tokens: usize,
}

pub(super) struct Sequence<'a> {
    pub(super) tokens: Range<usize>,
    /// `None` is a state of zeros.
    pub(super) initial_slot: Option<usize>,
    pub(super) final_slot: Option<usize>,
    token_slots: Option<Indices<'a>>,
}

impl Sequence<'_> {
    /// The slot that also gets the state after this token.
    #[inline(always)]
    pub(super) fn slot_after(&self, token: usize) -> Option<usize> {
        self.token_slots?.get(token).try_into().ok()
    }
}

impl<'a> Sequences<'a> {
    pub(super) fn check(
        batch: Batch<View<'a>>,
        tokens: usize,
        slots: usize,
        uses: &mut [SlotUse],
    ) -> Result<Self> {
        let tokens = batch.ends.map_or(Ok(tokens), |ends| ends.indices(0).check_ends("ends", tokens))?;
        for (argument, list) in
            ARGUMENTS.iter().zip([Some(batch.slots), batch.token_slots, batch.initial_slots])
        {
            for (index, slot) in list.iter().flat_map(|list| list.indices(0).iter().enumerate()) {
                let valid = slot == -1 || usize::try_from(slot).is_ok_and(|slot| slot < slots);
                let expected = || format!("a slot below {slots}, or -1");
                ensure!(valid, Index, argument, expected(), format!("{slot} at [{index}]"));
            }
        }
        let sequences = Self { batch, tokens };
        sequences.check_conflicts(uses)?;
        Ok(sequences)
    }

    fn check_conflicts(&self, uses: &mut [SlotUse]) -> Result<()> {
        let mut count = 0;
        for index in 0..self.len() {
            let mut list = |slot: Option<usize>, role: usize| {
                if let Some(slot) = slot {
                    uses[count] = [slot, role, index];
                    count += 1;
                }
            };
            let sequence = self.get(index);
            list(sequence.final_slot, FINAL);
            list(sequence.initial_slot, INITIAL);
            sequence.tokens.clone().for_each(|token| list(sequence.slot_after(token), AFTER_TOKEN));
        }
        uses[..count].sort_unstable();
        for uses in uses[..count].chunk_by(|[a, ..], [b, ..]| a == b) {
            let [slot, first_role, writer] = uses[0];
            let intruder = uses.iter().find(|&&[.., sequence]| first_role != INITIAL && sequence != writer);
            if let Some(&[_, role, sequence]) = intruder {
                let verb = if role == INITIAL { "reads" } else { "writes too" };
                let got =
                    format!("slot {slot}, which sequence {writer} writes and sequence {sequence} {verb}");
                return Err(Error::new(
                    ErrorKind::Index,
                    ARGUMENTS[role],
                    "slots that no other sequence writes",
                    got,
                ));
            }
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.batch.slots.len()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Sequence<'a> {
        let Batch { slots, ends, initial_slots, token_slots } = &self.batch;
        let slot = |list: &View| list.indices(0).get(index).try_into().ok();
        Sequence {
            tokens: ends.as_ref().map_or(index..index + 1, |ends| ends.indices(0).run(index)),
            initial_slot: slot(initial_slots.as_ref().unwrap_or(slots)),
            final_slot: slot(slots),
            token_slots: token_slots.as_ref().map(|slots| slots.indices(0)),
        }
    }

    /// Gives zeros to the tokens after the last sequence.
    pub(super) fn clear_spare_tokens(&self, out: &mut ViewMut) {
        if !out.is_empty() {
            let first = out.rows() / out.shape()[0] * self.tokens;
            with_float!(out.dtype(), T => (first..out.rows()).for_each(|row| out.row::<T>(row).clear()));
        }
    }
}
