//! What the clones of a group share: its link, which serves one call at a time, and the refusals that
//! have yet to go out.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use opwright_core::{Error, ErrorKind, Peers, Result, ensure};

use crate::link::Link;
use crate::opening::Opening;
use crate::session::Session;
use crate::transport::Transport;

pub(crate) struct Member {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) timeout: Duration,
    pub(crate) transport: &'static str,
    pub(crate) attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    process: u32,
    turns: AtomicU64,
    /// Never locked during a wait.
    state: Mutex<State>,
}

struct State {
    /// `None` while it is leased.
    link: Option<Box<Link>>,
    unsent_refusals: VecDeque<Opening>,
    preparations: u64,
}

impl Member {
    pub(crate) fn new(
        name: &'static str,
        rank: usize,
        size: usize,
        timeout: Duration,
        transport: Box<dyn Transport>,
    ) -> Self {
        let link = Some(Box::new(Link::new(transport, rank, size)));
        Self {
            rank,
            size,
            timeout,
            transport: name,
            attachment: OnceLock::new(),
            process: std::process::id(),
            turns: AtomicU64::new(0),
            state: Mutex::new(State { link, unsent_refusals: VecDeque::new(), preparations: 0 }),
        }
    }

    pub(crate) fn begin(&self, terms: fmt::Arguments, note: u64) -> Result<Session<'_>> {
        self.check_process()?;
        let mut link = self.lease().inspect_err(|error| self.refuse_while_busy(error))?;
        link.check_thread()?;
        self.turns.fetch_add(1, Relaxed);
        link.send_refusals()?;
        link.read_answers(0)?;
        Session::begin(link, &Opening::terms(terms, note))
    }

    pub(crate) fn close(&self) -> Result<()> {
        self.check_process()?;
        self.lease()?.close("it was closed");
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        let expected = "one that this process joined";
        ensure!(std::process::id() == self.process, Value, "group", expected, "one inherited through fork");
        Ok(())
    }

    fn has_peers(&self) -> bool {
        self.size > 1 && self.check_process().is_ok()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lease(&self) -> Result<Lease<'_>> {
        let busy =
            || Error::new(ErrorKind::Value, "group", "one call at a time", "a call from another thread too");
        let link = self.state().link.take().ok_or_else(busy)?;
        Ok(Lease { member: self, link: Some(link) })
    }

    /// Sends a refusal as soon as that takes no waiting.
    fn queue(&self, refusal: Opening) {
        self.state().unsent_refusals.push_back(refusal);
        drop(self.lease());
    }

    /// Calls that race have no order, so this refusal matches no other rank's.
    fn refuse_while_busy(&self, failure: &dyn Display) {
        self.turns.fetch_add(1, Relaxed);
        if self.has_peers() {
            self.queue(Opening::refusal_out_of_turn(failure, u64::MAX - self.rank as u64));
        }
    }
}

impl Peers for Member {
    fn exist(&self) -> bool {
        self.size > 1
    }

    fn turns(&self) -> u64 {
        self.turns.load(Relaxed)
    }

    fn refuse(&self, failure: &dyn Display) {
        if !self.has_peers() {
            return;
        }
        let Ok(mut link) = self.lease() else { return self.refuse_while_busy(failure) };
        self.turns.fetch_add(1, Relaxed);
        self.state().unsent_refusals.push_back(Opening::refusal(failure));
        // Whatever comes of it, this rank's own error is the one to report.
        _ = link.check_thread().and_then(|()| link.send_refusals());
    }

    /// It never waits, since the calling thread may be the one that is to start the other ranks.
    fn prepared(&self, failure: Option<&dyn Display>) {
        if !self.has_peers() {
            return;
        }
        let step = {
            let mut state = self.state();
            state.preparations += 1;
            state.preparations
        };
        if let Some(failure) = failure {
            self.queue(Opening::refusal_out_of_turn(failure, step));
        }
    }
}

/// The sole use of a member's link.
pub(crate) struct Lease<'a> {
    member: &'a Member,
    link: Option<Box<Link>>,
}

impl Lease<'_> {
    fn send_refusals(&mut self) -> Result<()> {
        loop {
            let Some(refusal) = self.member.state().unsent_refusals.pop_front() else { return Ok(()) };
            self.refuse(&refusal)?;
        }
    }
}

impl Drop for Lease<'_> {
    /// Sends the refusals that need no wait. The rest go before the next call.
    fn drop(&mut self) {
        loop {
            let mut state = self.member.state();
            let Some(refusal) = state.unsent_refusals.pop_front_if(|_| self.can_refuse_at_once()) else {
                state.link = self.link.take();
                return;
            };
            drop(state);
            _ = self.refuse(&refusal);
        }
    }
}

impl Deref for Lease<'_> {
    type Target = Link;

    fn deref(&self) -> &Link {
        self.link.as_ref().expect("it is returned only on drop")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Link {
        self.link.as_mut().expect("it is returned only on drop")
    }
}
