//! The thread that notices a dead rank, and that frees the communicator.
//!
//! A transfer whose peer has died spins on the GPU for ever, and NCCL reports only some such deaths. So kernels count
//! each transfer's start and its end in host memory, which a replayed graph does too, and a count that stays odd for
//! the group's timeout aborts the communicator.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use opwright_core::{Error, Result};

use super::nccl::{Communicator, timed_out};
use crate::memory::DeviceTensor;
use crate::params::{CLOSED, FAILED, MARKS};
use crate::reports::StreamKey;
use crate::runtime::Card;

const PERIOD: Duration = Duration::from_millis(20);

/// What a channel shares with its watchdog.
pub(super) struct Watched {
    pub(super) card: &'static Card,
    pub(super) timeout: Duration,
    /// The words that `mark.cu` shares with the host.
    pub(super) signals: &'static [AtomicU64; 3],
    /// What every seal is sent from, and what it is received into.
    pub(super) seals: DeviceTensor,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// Only the watchdog takes it.
    pub(super) communicator: Option<Communicator>,
    pub(super) failure: Option<Error>,
    /// The streams that have awaited its transfers, and so must hear of a failure.
    pub(super) clients: HashSet<StreamKey>,
}

impl Watched {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on the communicator, unless the channel has failed. An error fails it.
    pub(super) fn with_communicator(&self, work: impl FnOnce(&Communicator) -> Result<()>) -> Result<()> {
        let mut state = self.state();
        if let (None, Some(communicator)) = (&state.failure, &state.communicator) {
            state.failure = work(communicator).err();
        }
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Returns once the channel has been closed or has failed, and its communicator is free. The device must be current
    /// already: to choose it once the GPU is stuck could wait for a lock.
    pub(super) fn watch(&self) {
        let mut last_change = (0, Instant::now());
        let failure = loop {
            let marks = self.signals[MARKS as usize].load(SeqCst);
            if marks != last_change.0 {
                last_change = (marks, Instant::now());
            }
            let checked = self.with_communicator(|communicator| {
                communicator.is_ready()?;
                let is_stuck = marks % 2 == 1
                    && last_change.1.elapsed() > self.timeout
                    && marks == self.signals[MARKS as usize].load(SeqCst);
                if is_stuck { Err(timed_out(self.timeout)) } else { Ok(()) }
            });
            if checked.is_err() || self.signals[CLOSED as usize].load(SeqCst) != 0 {
                break checked.err();
            }
            std::thread::sleep(PERIOD);
        };
        let mut state = self.state();
        // Both come before the abort, which lets the streams go on.
        if let Some(failure) = &failure {
            self.signals[FAILED as usize].store(1, SeqCst);
            state.clients.iter().for_each(|&client| self.card.fail(client, failure.clone()));
        }
        let communicator = state.communicator.take().expect("there is one watchdog");
        drop(state);
        communicator.release(failure.is_some());
    }
}
