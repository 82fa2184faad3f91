//! One collective: an agreement on its terms, and then its rounds.
//!
//! Nobody waits for the agreement until there is data to post: the first chunk of a product is computed
//! meanwhile.

use std::ops::Range;

use opwright_core::Result;

use crate::link::Inbox;
use crate::member::Lease;
use crate::opening::Opening;
use crate::transport::OUTBOX;

/// A collective in progress. Dropping it without [`Session::finish`] closes the group, unless it has
/// failed in a way that all ranks see alike.
pub struct Session<'a> {
    link: Lease<'a>,
    agreed: bool,
    /// Whether all ranks have stopped at this very point.
    settled: bool,
}

impl<'a> Session<'a> {
    pub(crate) fn begin(link: Lease<'a>, terms: &Opening) -> Result<Self> {
        let mut session = Self { link, agreed: false, settled: false };
        session.link.open(terms)?;
        Ok(session)
    }

    /// Waits for every rank's terms, checks them, and returns their notes.
    pub fn notes(&mut self) -> Result<&[u64]> {
        if !self.agreed {
            if let Some(error) = self.link.read_openings()? {
                return Err(self.settle(error));
            }
            self.agreed = true;
        }
        Ok(self.link.notes())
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
        self.settled = self.link.settle();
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
