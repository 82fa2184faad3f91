//! The threads and the instruction set that kernels are handed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opwright_simd::{DefaultFloatMode, IsaError, Token};

use crate::error::{Error, ErrorKind, Result};
use crate::tiling::{Hardware, Split};
use crate::view::{RowsMut, ViewMut};
use crate::workspace::{Arena, Slots};

/// Lends threads. Implement it to run operators on an engine's own pool.
pub trait Executor: Sync {
    /// The most threads that it can lend at once, the caller's included.
    fn threads(&self) -> usize;

    /// Calls `worker` on up to `workers` threads, and returns when those calls have.
    ///
    /// A worker claims tasks until none is left and never waits for another, so the calls need not
    /// be concurrent, and all but one may be skipped.
    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync));

    /// As [`Executor::run`], for the parallel region of a whole program. Its calls return together, so
    /// one that is late has no task to finish: its thread has lost its core.
    fn run_region(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        self.run(workers, worker);
    }

    /// The fewest threads that a loop must keep busy to be worth a call of [`Executor::run`]. One that
    /// wakes all its threads for every loop should ask for more than two.
    fn min_workers(&self) -> usize {
        2
    }
}

/// The executor that uses the calling thread alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Executor for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, _workers: usize, worker: &(dyn Fn() + Sync)) {
        worker();
    }
}

/// Where a call runs.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    executor: &'a dyn Executor,
    token: Token,
    invariant: bool,
}

impl<'a> Context<'a> {
    /// Uses the fastest instruction set, or the one that `OPWRIGHT_ISA` names.
    pub fn new(executor: &'a dyn Executor) -> Result<Self> {
        let name = std::env::var_os("OPWRIGHT_ISA").unwrap_or_default();
        let name = name.to_string_lossy();
        let token =
            if name.trim().is_empty() { Ok(Token::best()) } else { name.parse().and_then(Token::new) };
        let token = token.map_err(|error| {
            let names: Vec<_> = Token::available().map(Token::isa).collect();
            let expected =
                format!("an instruction set of this processor ({})", crate::error::alternatives(&names));
            let cause = if let IsaError::Refused(_) = error { format!(": {error}") } else { String::new() };
            Error::new(ErrorKind::Value, "OPWRIGHT_ISA", expected, format!("{name:?}{cause}"))
        })?;
        Ok(Self::with_token(executor, token))
    }

    /// Uses the given instruction set.
    pub fn with_token(executor: &'a dyn Executor, token: Token) -> Self {
        Self { executor, token, invariant: false }
    }

    /// Whether calls choose their kernels without regard to the number of rows.
    ///
    /// A token's results then have the same bits decoded, prefilled, in chunks or in any batch. Products with
    /// block formats always have that. The others and attention are slower for it.
    #[must_use]
    pub fn invariant(self, invariant: bool) -> Self {
        Self { invariant, ..self }
    }

    /// The instruction set, for [`dispatch!`](opwright_simd::dispatch).
    #[inline]
    pub fn token(&self) -> Token {
        self.token
    }

    /// The threads.
    pub fn executor(&self) -> &'a dyn Executor {
        self.executor
    }

    /// The description to plan for.
    pub fn hardware(&self) -> Hardware {
        let hardware = Hardware::new(self.token.isa(), self.executor.threads());
        Hardware { invariant: self.invariant, min_workers: self.executor.min_workers(), ..hardware }
    }
}

// For kernels.
#[doc(hidden)]
impl<'a> Context<'a> {
    /// Calls `task` once with the items of each task of `split`.
    pub fn for_each(&self, split: Split, task: impl Fn(Range<usize>) + Sync) {
        self.run(split, &mut Slots::default(), &|items, _| task(items));
    }

    /// As [`Context::for_each`], with a scratch slot that no other running task has.
    pub fn for_each_with(&self, split: Split, slots: &mut Slots, task: impl Fn(Range<usize>, Arena) + Sync) {
        self.run(split, slots, &task);
    }

    /// As [`Context::for_each`] over rows, and hands each task those rows of `outputs`.
    pub fn for_rows<const N: usize>(
        &self,
        split: Split,
        outputs: [&mut ViewMut; N],
        task: impl Fn(Range<usize>, [RowsMut; N]) + Sync,
    ) {
        self.for_rows_with(split, outputs, &mut Slots::default(), |rows, outputs, _| task(rows, outputs));
    }

    /// As [`Context::for_rows`], with a scratch slot that no other running task has.
    pub fn for_rows_with<const N: usize>(
        &self,
        split: Split,
        outputs: [&mut ViewMut; N],
        slots: &mut Slots,
        task: impl Fn(Range<usize>, [RowsMut; N], Arena) + Sync,
    ) {
        self.for_tiles_with(split, 1, outputs, slots, task);
    }

    /// As [`Context::for_rows_with`], where each item of `split` is a tile of `height` rows.
    /// The outputs have equally many rows, and their last tile may be short.
    pub fn for_tiles_with<const N: usize>(
        &self,
        split: Split,
        height: usize,
        outputs: [&mut ViewMut; N],
        slots: &mut Slots,
        task: impl Fn(Range<usize>, [RowsMut; N], Arena) + Sync,
    ) {
        let end = outputs.first().map_or(usize::MAX, |output| output.rows());
        self.run(split, slots, &|tiles, slot| {
            let rows = tiles.start.saturating_mul(height)..end.min(tiles.end.saturating_mul(height));
            // SAFETY: the outputs are borrowed exclusively, and tasks have disjoint ranges.
            let claimed = outputs.each_ref().map(|output| unsafe { RowsMut::claim(output, rows.clone()) });
            task(rows, claimed, slot);
        });
    }

    fn run(&self, split: Split, slots: &mut Slots, task: &(dyn Fn(Range<usize>, Arena) + Sync)) {
        self.for_each_worker(split, slots, &|claims, mut slot| {
            claims.for_each(|items| task(items, slot.reborrow()))
        });
    }

    /// Calls `worker` on each thread that takes part, with its scratch slot and an iterator that
    /// claims tasks. It can so look at its next task, to prefetch for it, before it ends the current one.
    pub fn for_each_worker(&self, split: Split, slots: &mut Slots, worker: &(dyn Fn(Claims, Arena) + Sync)) {
        let size = slots.size;
        let memory = Shared(slots.bytes[..split.workers.saturating_mul(size)].as_mut_ptr());
        let (next_slot, next_task) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work_in = |slot: usize| {
            // SAFETY: `slot` is below `split.workers`, and is in use on this thread alone.
            let scratch = unsafe { std::slice::from_raw_parts_mut(memory.offset(slot * size), size) };
            worker(Claims { split, next: &next_task }, Arena::new(scratch));
        };
        if split.workers > 1 && split.tasks > 1 {
            self.executor.run(split.workers, &|| {
                let slot = next_slot.fetch_add(1, Relaxed);
                if slot < split.workers {
                    let _mode = DefaultFloatMode::enter();
                    work_in(slot);
                }
            });
        }
        // Small jobs run here, and so does whatever a faulty executor has left undone.
        if next_slot.load(Relaxed) == 0 && split.workers > 0 {
            work_in(0);
        }
    }
}

/// The items of each task that one worker claims. No two workers get the same task.
pub struct Claims<'a> {
    split: Split,
    next: &'a AtomicUsize,
}

impl Iterator for Claims<'_> {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        let task = self.next.fetch_add(1, Relaxed);
        (task < self.split.tasks).then(|| self.split.range(task))
    }
}

/// The start of the workers' slots.
struct Shared(*mut u8);

// SAFETY: each thread derives only the address of its own slot.
unsafe impl Sync for Shared {}

impl Shared {
    fn offset(&self, bytes: usize) -> *mut u8 {
        self.0.wrapping_add(bytes)
    }
}
