//! The computations.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;

use opwright_comm::Session;
use opwright_core::{Result, ensure};

/// Only rank 0's bias is added, so one that it lacks would be lost without a word.
fn check_biases(session: &mut Session) -> Result<()> {
    let first = session.notes()?.iter().position(|&has_bias| has_bias != 0).unwrap_or(0);
    if first > 0 {
        session.settle(());
    }
    ensure!(first == 0, Missing, "bias", format!("one on rank 0, as on rank {first}"), "none");
    Ok(())
}
