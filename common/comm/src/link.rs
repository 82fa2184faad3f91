//! The rounds of one rank, over any transport.

use std::fmt;
use std::ops::Range;

use opwright_core::{Error, ErrorKind, Result};

use crate::opening::{Opening, Openings};
use crate::transport::{DEPTH, OUTBOX, Transport, slot};

/// How many refusals may be unanswered. A peer claims the round after the last of them before it reads that.
const MOST_REFUSALS: u64 = DEPTH as u64 - 1;

/// A rank's transport, and how far its rounds have come.
pub(crate) struct Link {
    /// Or why there is none any more.
    transport: Result<Box<dyn Transport>, String>,
    rank: usize,
    claimed: u64,
    posted: u64,
    received: u64,
    released: u64,
    /// For each slot and each rank, the part that this rank is sent.
    incoming: [Vec<Range<usize>>; DEPTH],
    /// Where those parts are, in the round that is being read.
    places: Vec<Place>,
    notes: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Place(*const u8, usize);

// SAFETY: a place is only read, and only through an `Inbox`, which keeps its round from being released.
unsafe impl Send for Place {}
// SAFETY: as for `Send`.
unsafe impl Sync for Place {}

impl Link {
    pub(crate) fn new(transport: Box<dyn Transport>, rank: usize, size: usize) -> Self {
        Self {
            transport: Ok(transport),
            rank,
            claimed: 0,
            posted: 0,
            received: 0,
            released: 0,
            incoming: std::array::from_fn(|_| vec![0..0; size]),
            places: vec![Place(std::ptr::null(), 0); size],
            notes: vec![0; size],
        }
    }

    /// Drops the transport, which tells the others where it can. The first reason is the one that is kept.
    pub(crate) fn close(&mut self, reason: impl fmt::Display) {
        if self.transport.is_ok() {
            self.transport = Err(reason.to_string());
        }
    }

    /// Takes one step on the transport, and closes it if that fails: the ranks are then out of step.
    /// Whoever calls this has let go of the last inbox, so its round is released first.
    fn step<T>(&mut self, step: impl FnOnce(&mut dyn Transport) -> Result<T>) -> Result<T> {
        let closed = |reason: &mut String| {
            Error::new(
                ErrorKind::Communication,
                "group",
                "an open one",
                format!("one that is not, since {reason}"),
            )
        };
        let transport = self.transport.as_deref_mut().map_err(closed)?;
        (self.released..self.received).for_each(|round| transport.release(round));
        self.released = self.received;
        step(transport).inspect_err(|error| self.close(format_args!("a call failed ({error})")))
    }

    pub(crate) fn claim(&mut self) -> Result<*mut u8> {
        assert!(self.posted - self.received < DEPTH as u64, "too many rounds on their way");
        let (round, rank, fresh) = (self.posted, self.rank, self.claimed == self.posted);
        self.claimed = round + 1;
        self.step(|transport| {
            if fresh {
                transport.claim(round)?;
            }
            Ok(transport.outbox(round, rank))
        })
    }

    pub(crate) fn post(&mut self, parts: &dyn Fn(usize, usize) -> Range<usize>) -> Result<()> {
        self.claim()?;
        let (round, rank) = (self.posted, self.rank);
        for (from, part) in self.incoming[slot(round)].iter_mut().enumerate() {
            *part = parts(from, rank);
            assert!(part.start <= part.end && part.end <= OUTBOX, "a part outside the outbox");
        }
        self.posted += 1;
        self.step(|transport| transport.post(round, parts))
    }

    pub(crate) fn receive(&mut self) -> Result<Inbox<'_>> {
        assert!(self.received < self.posted, "no round on its way");
        let round = self.received;
        self.step(|transport| transport.wait(round))?;
        self.received += 1;
        let transport = self.transport.as_deref().expect("the step has just succeeded");
        for (from, (place, part)) in self.places.iter_mut().zip(&self.incoming[slot(round)]).enumerate() {
            *place = Place(transport.outbox(round, from).wrapping_add(part.start), part.len());
        }
        Ok(Inbox(&self.places))
    }

    /// Releases the last round, and returns whether the link is open with no round on its way.
    pub(crate) fn settle(&mut self) -> bool {
        self.received == self.posted && self.step(|_| Ok(())).is_ok()
    }

    /// Fails, and stays open, if the calling thread may not use the transport.
    pub(crate) fn check_thread(&self) -> Result<()> {
        self.transport.as_ref().map_or(Ok(()), |transport| transport.check_thread())
    }

    pub(crate) fn open(&mut self, opening: &Opening) -> Result<()> {
        // SAFETY: an outbox is larger and more aligned than this, and its readers have released it.
        unsafe { self.claim()?.cast::<Opening>().write(*opening) };
        self.post(&|_, _| 0..size_of::<Opening>())
    }

    /// Reads the oldest round, which is of openings, and returns any objection to its collective. It closes
    /// the link if the ranks are out of step.
    pub(crate) fn read_openings(&mut self) -> Result<Option<Error>> {
        self.receive()?;
        let openings = Openings(Inbox(&self.places));
        self.notes.iter_mut().zip(openings.iter()).for_each(|(note, opening)| *note = opening.note);
        let Some(objection) = openings.objection() else { return Ok(None) };
        let Some(error) = openings.out_of_step() else { return Ok(Some(objection)) };
        self.step(|_| Err(error))
    }

    /// Those of the last openings.
    pub(crate) fn notes(&self) -> &[u64] {
        &self.notes
    }

    /// Posts a refusal, between two collectives. The others' answers are read later.
    pub(crate) fn refuse(&mut self, refusal: &Opening) -> Result<()> {
        self.read_answers(MOST_REFUSALS - 1)?;
        self.open(refusal)
    }

    /// Whether [`Link::refuse`] would not wait.
    pub(crate) fn can_refuse_at_once(&self) -> bool {
        let Ok(transport) = &self.transport else { return true };
        self.posted - self.received < MOST_REFUSALS
            && transport.can_claim_at_once(self.posted)
            && transport.check_thread().is_ok()
    }

    /// Reads the rounds of this rank's refusals, until only `left` are on their way.
    pub(crate) fn read_answers(&mut self, left: u64) -> Result<()> {
        while self.posted - self.received > left {
            self.read_openings()?;
        }
        Ok(())
    }
}

/// What each rank has sent to this one in a round.
#[derive(Clone, Copy)]
pub struct Inbox<'a>(&'a [Place]);

impl<'a> Inbox<'a> {
    /// The part from one rank. It is as aligned as its offset in the outbox.
    pub fn from(self, rank: usize) -> &'a [u8] {
        let Place(start, len) = self.0[rank];
        // SAFETY: the part is within an outbox, which nobody writes until this rank releases the round.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    /// The parts in rank order.
    pub fn parts(self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        (0..self.0.len()).map(move |rank| self.from(rank))
    }
}
