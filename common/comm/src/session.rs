//! One collective: an agreement on its terms, and then its rounds.
//!
//! The terms travel in a round of fixed size, which is safe whatever the ranks disagree on. Every rank
//! reads everyone's, so all reach the same verdict. Nobody waits for it until there is data to post:
//! the first chunk of a product is computed meanwhile.

use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::MutexGuard;

use bytemuck::{Pod, Zeroable};
use opwright_core::{Error, ErrorKind, Result};

use crate::transport::{DEPTH, OUTBOX, Transport, missing, slot};

/// Changes whenever two versions would misread each other's rounds.
const PROTOCOL: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Opening {
    protocol: u32,
    /// Whether `text` is an error instead of terms.
    refused: u32,
    note: u64,
    /// UTF-8, padded with zeros.
    text: [[u8; 16]; 15],
}

impl Opening {
    fn text(&self) -> String {
        String::from_utf8_lossy(self.text.as_flattened()).trim_end_matches('\0').into()
    }
}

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

    fn claim(&mut self) -> Result<*mut u8> {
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

    fn post(&mut self, parts: &dyn Fn(usize, usize) -> Range<usize>) -> Result<()> {
        self.claim()?;
        let (round, rank) = (self.posted, self.rank);
        for (from, part) in self.incoming[slot(round)].iter_mut().enumerate() {
            *part = parts(from, rank);
            assert!(part.start <= part.end && part.end <= OUTBOX, "a part outside the outbox");
        }
        self.posted += 1;
        self.step(|transport| transport.post(round, parts))
    }

    fn receive(&mut self) -> Result<Inbox<'_>> {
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

/// A collective in progress. Dropping it without [`Session::finish`] closes the group, unless it has
/// failed in a way that all ranks see alike.
pub struct Session<'a> {
    link: MutexGuard<'a, Link>,
    agreed: bool,
    /// Whether all ranks have stopped at this very point.
    settled: bool,
}

impl<'a> Session<'a> {
    pub(crate) fn begin(
        link: MutexGuard<'a, Link>,
        terms: Result<fmt::Arguments, &Error>,
        note: u64,
    ) -> Result<Self> {
        let mut opening =
            Opening { protocol: PROTOCOL, refused: terms.is_err().into(), note, ..Zeroable::zeroed() };
        let mut text = opening.text.as_flattened_mut();
        match terms {
            Ok(terms) => text.write_fmt(terms).expect("terms fit in an opening"),
            // The start of a long message will do.
            Err(error) => _ = write!(text, "{error}"),
        }
        let mut session = Self { link, agreed: false, settled: false };
        session.outbox()?[..size_of::<Opening>()].copy_from_slice(bytemuck::bytes_of(&opening));
        session.link.post(&|_, _| 0..size_of::<Opening>())?;
        Ok(session)
    }

    /// Waits for every rank's terms, checks them, and returns their notes.
    pub fn notes(&mut self) -> Result<&[u64]> {
        if !self.agreed {
            self.link.receive()?;
            let Link { places, notes, .. } = &mut *self.link;
            let openings = || Inbox(places).parts().map(bytemuck::from_bytes::<Opening>);
            notes.iter_mut().zip(openings()).for_each(|(note, opening)| *note = opening.note);
            if let Some(error) = objection(openings) {
                return Err(self.settle(error));
            }
            self.agreed = true;
        }
        Ok(&self.link.notes)
    }

    /// The [`OUTBOX`] bytes for the next round, with arbitrary contents. They start on a page.
    pub fn outbox(&mut self) -> Result<&mut [u8]> {
        // SAFETY: every reader of these bytes has released them, and the session is borrowed exclusively.
        self.link.claim().map(|start| unsafe { std::slice::from_raw_parts_mut(start, OUTBOX) })
    }

    /// Sends the outbox on its way, without waiting for it. `parts(from, to)` is the range of the outbox
    /// of `from` that goes to `to`, and must be the same function on every rank.
    pub fn post(&mut self, parts: impl Fn(usize, usize) -> Range<usize>) -> Result<()> {
        self.notes()?;
        self.link.post(&parts)
    }

    /// Waits for the oldest round that has been posted and not yet received.
    pub fn receive(&mut self) -> Result<Inbox<'_>> {
        self.notes()?;
        self.link.receive()
    }

    /// [`Session::receive`] and [`Session::outbox`] at once, for a round that answers another.
    pub fn receive_with_outbox(&mut self) -> Result<(Inbox<'_>, &mut [u8])> {
        self.notes()?;
        let start = self.link.claim()?;
        // SAFETY: as in `outbox`. Fewer than `DEPTH` rounds were on their way, so the inbox is another slot.
        Ok((self.link.receive()?, unsafe { std::slice::from_raw_parts_mut(start, OUTBOX) }))
    }

    /// Ends a collective whose rounds have all been received.
    pub fn finish(mut self) -> Result<()> {
        self.notes()?;
        self.settle(());
        Ok(())
    }

    /// Ends the collective early with an outcome that every rank has worked out from the same rounds,
    /// all of them received. The group stays usable.
    pub fn settle<T>(&mut self, outcome: T) -> T {
        self.settled = self.link.received == self.link.posted && self.link.step(|_| Ok(())).is_ok();
        outcome
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if !self.settled {
            self.link.close("a call stopped part-way");
        }
    }
}

/// Why the collective cannot go ahead, in words that are the same on every rank.
fn objection<'a, I: Iterator<Item = &'a Opening>>(openings: impl Fn() -> I) -> Option<Error> {
    let first = openings().next()?;
    let find = |odd: &dyn Fn(&Opening) -> bool| openings().enumerate().find(|(_, opening)| odd(opening));
    if let Some((rank, _)) = find(&|opening| opening.protocol != first.protocol) {
        return Some(missing([rank], "a version of opwright that cannot talk to that of rank 0"));
    }
    if let Some((rank, refusal)) = find(&|opening| opening.refused != 0) {
        return Some(missing([rank], format!("its refusal ({})", refusal.text())));
    }
    let (rank, other) = find(&|opening| opening.text != first.text)?;
    let got = format!("{} on rank 0, but {} on rank {rank}", first.text(), other.text());
    Some(Error::new(ErrorKind::Shape, "group", "the same call on every rank", got))
}
