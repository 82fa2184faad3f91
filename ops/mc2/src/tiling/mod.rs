//! How the work is cut into chunks. Ranks must cut alike, so chunks depend on nothing but the extents
//! that they agree on: never on a rank's threads, cache or weight format.

pub(crate) mod ascend;
pub(crate) mod collectives;
pub(crate) mod cuda;
pub(crate) mod experts;
pub(crate) mod gather;
pub(crate) mod reduce;

use std::ops::Range;

use opwright_comm::OUTBOX;
use opwright_core::{Phase, Result, Split, ensure};

/// Rows in one product. Each chunk streams the weight again, as each block of rows does within the
/// matrix engine. Its blocks are about this tall, so chunks cost no traffic that `linear` is spared.
const CHUNK_ROWS: usize = 256;

/// Bytes that a rank sends in one round: few enough to still be in a cache when they are read.
const ROUND_BYTES: usize = 1 << 20;

/// Rows in chunks of nearly equal size, one for each round.
#[derive(Clone, Copy)]
pub(crate) struct Chunks(Split);

impl Chunks {
    /// Cuts `rows`, each of which is `multiplied` rows of a product and takes `bytes` of an outbox.
    fn new(rows: usize, multiplied: usize, bytes: usize) -> Result<Self> {
        let most = (CHUNK_ROWS / multiplied).clamp(1, rows_in_outbox(bytes)?);
        Ok(Self(Split { items: rows, tasks: rows.div_ceil(most), workers: 1 }))
    }

    pub(crate) fn count(self) -> usize {
        self.0.tasks
    }

    pub(crate) fn rows(self, chunk: usize) -> Range<usize> {
        self.0.range(chunk)
    }

    fn longest(self) -> usize {
        self.0.items.div_ceil(self.count().max(1))
    }

    fn phase(self, name: &'static str, kernel: &'static str, split: Split) -> Phase {
        Phase::new(name, kernel, split).block("chunks", self.count()).block("rows", self.longest())
    }
}

fn rows_in_outbox(bytes: usize) -> Result<usize> {
    let expected = || format!("at most {OUTBOX} bytes to send for one row");
    ensure!(bytes <= OUTBOX, Unsupported, "row width", expected(), bytes);
    Ok(OUTBOX / bytes.max(1))
}
