//! The first round of every collective, in which each rank gives its terms or says why it has none.
//!
//! The round has a fixed size, so it is safe whatever the ranks disagree on. Every rank reads everyone's
//! opening, so all reach the same verdict.

use std::fmt::{self, Display};
use std::io::Write;

use bytemuck::{Pod, Zeroable};
use opwright_core::{Error, ErrorKind};

use crate::link::Inbox;
use crate::transport::missing;

/// Changes whenever two versions would misread each other's rounds.
const PROTOCOL: u32 = 2;

// The kinds of opening.
const TERMS: u32 = 0;
const REFUSAL: u32 = 1;
const REFUSAL_OUT_OF_TURN: u32 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Opening {
    protocol: u32,
    kind: u32,
    pub(crate) note: u64,
    /// The terms or the error in UTF-8, padded with zeros.
    text: [[u8; 16]; 15],
}

impl Opening {
    /// Also returns whether the whole text fits.
    fn new(kind: u32, note: u64, text: &dyn Display) -> (Self, bool) {
        let mut opening = Self { protocol: PROTOCOL, kind, note, ..Zeroable::zeroed() };
        let fits = write!(opening.text.as_flattened_mut(), "{text}").is_ok();
        (opening, fits)
    }

    pub(crate) fn terms(terms: fmt::Arguments, note: u64) -> Self {
        let (opening, fits) = Self::new(TERMS, note, &terms);
        assert!(fits, "terms fit in an opening");
        opening
    }

    /// Takes the place of exactly one collective. The start of a long message will do.
    pub(crate) fn refusal(failure: &dyn Display) -> Self {
        Self::new(REFUSAL, 0, failure).0
    }

    /// For a failure that costs this rank an unknown number of collectives, such as that of a plan. The
    /// ranks are still in step only if all have failed at the same `step`.
    pub(crate) fn refusal_out_of_turn(failure: &dyn Display, step: u64) -> Self {
        Self::new(REFUSAL_OUT_OF_TURN, step, failure).0
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(self.text.as_flattened()).trim_end_matches('\0').into()
    }

    fn quote(&self, rank: usize) -> Error {
        missing([rank], format!("its refusal ({})", self.text()))
    }
}

/// Every rank's opening.
#[derive(Clone, Copy)]
pub(crate) struct Openings<'a>(pub(crate) Inbox<'a>);

impl<'a> Openings<'a> {
    pub(crate) fn iter(self) -> impl Iterator<Item = &'a Opening> {
        self.0.parts().map(bytemuck::from_bytes)
    }

    fn find(self, odd: impl Fn(&Opening) -> bool) -> Option<(usize, &'a Opening)> {
        self.iter().enumerate().find(|(_, opening)| odd(opening))
    }

    /// Why the ranks can no longer tell which of their calls belong together.
    pub(crate) fn out_of_step(self) -> Option<Error> {
        let (rank, refusal) = self.find(|opening| opening.kind == REFUSAL_OUT_OF_TURN)?;
        self.find(|opening| (opening.kind, opening.note) != (refusal.kind, refusal.note))?;
        Some(refusal.quote(rank))
    }

    /// Why the collective cannot go ahead, in words that are the same on every rank.
    pub(crate) fn objection(self) -> Option<Error> {
        let first = self.iter().next()?;
        if let Some((rank, _)) = self.find(|opening| opening.protocol != first.protocol) {
            return Some(missing([rank], "a version of opwright that cannot talk to that of rank 0"));
        }
        if let Some((rank, refusal)) = self.find(|opening| opening.kind != TERMS) {
            return Some(refusal.quote(rank));
        }
        let (rank, other) = self.find(|opening| opening.text != first.text)?;
        let got = format!("{} on rank 0, but {} on rank {rank}", first.text(), other.text());
        Some(Error::new(ErrorKind::Shape, "group", "the same call on every rank", got))
    }
}
