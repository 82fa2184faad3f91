//! Where the kernels of each stream report a bad index, and its channels a failure.

use std::collections::HashMap;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU64;
use std::sync::{MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use opwright_core::gpu::Report;
use opwright_core::{Error, Result};

use crate::runtime::{Card, Raw};

const RECORD_BYTES: usize = 3 * size_of::<u64>();
/// Records are allocated this many at a time. A stream's first call may be captured by a graph, which forbids that.
const BATCH: usize = 4096;
/// `cudaStreamPerThread`: one handle for another stream on each thread.
const PER_THREAD: usize = 2;

/// The addresses of a card's records, in mapped host memory. None is ever freed, as a graph may still hold it.
#[derive(Default)]
pub(crate) struct Records {
    by_stream: HashMap<StreamKey, usize>,
    failures: HashMap<StreamKey, Error>,
    /// These hold zeros.
    spare: Vec<usize>,
}

/// Which stream a handle means on the calling thread.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamKey(usize, Option<ThreadId>);

impl StreamKey {
    /// Stands for every graph, as one may be replayed on any stream, with no call of ours.
    pub(crate) const GRAPHS: Self = Self(usize::MAX, None);

    pub(crate) fn of(stream: Raw) -> Self {
        Self(stream.addr(), (stream.addr() == PER_THREAD).then(|| thread::current().id()))
    }
}

impl Card {
    /// Returns an error that the work on any of its streams has met so far, such as a bad index, and forgets it.
    pub fn take_fault(&self) -> Result<()> {
        let mut records = self.records();
        let failed = records.failures.keys().next().copied();
        failed.and_then(|key| records.failures.remove(&key)).map_or(Ok(()), Err)?;
        records.by_stream.values().try_for_each(|&record| self.take(record))
    }

    /// The same, for the work on one `cudaStream_t`, and for any graph's replay.
    pub fn take_fault_of(&self, stream: *mut std::ffi::c_void) -> Result<()> {
        self.take_fault_at(StreamKey::of(stream))?;
        self.take_fault_at(StreamKey::GRAPHS)
    }

    pub(crate) fn take_fault_at(&self, key: StreamKey) -> Result<()> {
        let mut records = self.records();
        records.failures.remove(&key).map_or(Ok(()), Err)?;
        records.by_stream.get(&key).map_or(Ok(()), |&record| self.take(record))
    }

    /// Leaves an error for the next wait for a stream.
    pub(crate) fn fail(&self, stream: StreamKey, error: Error) {
        self.records().failures.insert(stream, error);
    }

    /// The record of a stream, which it gets when it first needs one.
    pub(crate) fn record_of(&self, key: StreamKey) -> Result<*mut u64> {
        let mut records = self.records();
        if !records.by_stream.contains_key(&key) {
            let record = self.new_record(&mut records)?;
            records.by_stream.insert(key, record);
        }
        Ok(with_exposed_provenance_mut(records.by_stream[&key]))
    }

    /// Zeros that both the host and the device can reach.
    pub(crate) fn mapped_words(&self) -> Result<&'static [AtomicU64; 3]> {
        let record = self.new_record(&mut self.records())?;
        // SAFETY: a record is three aligned words that are never freed, and no one else has this one.
        Ok(unsafe { &*with_exposed_provenance_mut(record) })
    }

    fn new_record(&self, records: &mut Records) -> Result<usize> {
        self.stock(records)?;
        Ok(records.spare.pop().expect("it has been stocked"))
    }

    /// Makes sure that there is a spare record.
    pub(crate) fn stock(&self, records: &mut Records) -> Result<()> {
        if records.spare.is_empty() {
            let mut batch = null_mut();
            // SAFETY: it writes one address, of as many bytes as are then zeroed.
            unsafe {
                let status =
                    (self.runtime.api.allocate_mapped)(self.ordinal, &mut batch, BATCH * RECORD_BYTES);
                self.runtime.check(status, "a device that starts")?;
                batch.cast::<u8>().write_bytes(0, BATCH * RECORD_BYTES);
            }
            records.spare.extend((0..BATCH).map(|index| batch.expose_provenance() + index * RECORD_BYTES));
        }
        Ok(())
    }

    pub(crate) fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, record: usize) -> Result<()> {
        // SAFETY: it is what `record_of` gives a stream for its report address.
        unsafe { Report::take(with_exposed_provenance_mut(record), self.gpu.device) }
    }
}
