//! Where the kernels of each stream report a bad index.

use std::collections::BTreeMap;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{MutexGuard, PoisonError};

use opwright_core::Result;
use opwright_core::npu::{LINE, MOST_CORES, reported};

use super::card::{Card, Raw};

/// A stream's record has a line for each core.
const RECORD_BYTES: usize = (LINE * MOST_CORES) as usize;
/// Records are allocated this many at a time, so that a stream's first call seldom allocates or waits.
const BATCH: usize = 32;

/// The device addresses of a card's records. They are never freed.
#[derive(Default)]
pub(super) struct Records {
    by_stream: BTreeMap<usize, usize>,
    /// These hold zeros.
    spare: Vec<usize>,
}

impl Card {
    fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The address of a stream's record, which it gets when it first needs one.
    pub(super) fn record_of(&self, stream: Raw) -> Result<usize> {
        let mut records = self.records();
        if let Some(&record) = records.by_stream.get(&stream.addr()) {
            return Ok(record);
        }
        if records.spare.is_empty() {
            let mut batch = null_mut();
            // SAFETY: it writes one address.
            let status = unsafe { (self.acl.allocate)(&mut batch, BATCH * RECORD_BYTES, 0) };
            self.acl.check(status, "a device with free memory")?;
            // SAFETY: the memory is new, and has this size.
            unsafe { self.upload(batch.cast(), &vec![0; BATCH * RECORD_BYTES]) }?;
            records.spare.extend((0..BATCH).map(|index| batch.expose_provenance() + index * RECORD_BYTES));
        }
        let record = records.spare.pop().expect("there is a spare one by now");
        records.by_stream.insert(stream.addr(), record);
        Ok(record)
    }

    /// Returns the error that a stream's kernels have reported, once.
    ///
    /// # Safety
    /// The stream must have no work left.
    pub(super) unsafe fn take_report(&self, stream: Raw) -> Result<()> {
        let Some(&record) = self.records().by_stream.get(&stream.addr()) else { return Ok(()) };
        let record = with_exposed_provenance_mut(record);
        let mut lines = [0; RECORD_BYTES];
        // SAFETY: a record has this size, holds zeros or reports, and only this stream's kernels write it.
        unsafe {
            self.download(&mut lines, record)?;
            let first = lines.chunks(LINE as usize).try_for_each(|line| {
                reported(std::array::from_fn(|word| u64::from_ne_bytes(line.as_chunks().0[word])))
            });
            if first.is_err() {
                self.upload(record, &[0; RECORD_BYTES])?;
            }
            first
        }
    }

    /// Frees the record of a stream that is about to be destroyed, as a new one may get the same handle.
    pub(super) fn release_record(&self, stream: Raw) {
        let Some(record) = self.records().by_stream.remove(&stream.addr()) else { return };
        // SAFETY: the stream is still alive. Once it has been waited for, no kernel has the record.
        let is_clear = unsafe {
            (self.acl.synchronize)(stream) == 0
                && self.upload(with_exposed_provenance_mut(record), &[0; RECORD_BYTES]).is_ok()
        };
        self.records().spare.extend(is_clear.then_some(record));
    }
}
