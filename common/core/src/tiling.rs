//! What a `tiling` function is given, and what it returns.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use opwright_simd::Isa;

use crate::caches::Caches;
use crate::dtype::Device;
use crate::gpu::Gpu;
use crate::npu::Npu;

/// A description of a processor, which need not be this one.
///
/// Only `isa`, `invariant`, `gpu` and `npu` can change a result. The other fields move work about, and never reorder a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Hardware {
    /// The instruction set that kernels will use.
    pub isa: Isa,
    /// Whether a row's result has the same bits whatever other rows a call has. See [`Context::invariant`](crate::Context::invariant).
    pub invariant: bool,
    /// The most threads that may work on one call.
    pub threads: usize,
    /// One core's share of the second-level cache, in bytes. Where cores differ, the least.
    pub cache: usize,
    /// What the process can count on of the last-level cache, in bytes.
    pub shared_cache: usize,
    /// The least work worth another thread, in cycles.
    pub grain: usize,
    /// Work that would keep fewer threads busy stays on the calling one.
    pub min_workers: usize,
    /// The GPU that kernels run on instead of this processor.
    pub gpu: Option<Gpu>,
    /// Or the NPU.
    pub npu: Option<Npu>,
}

impl Hardware {
    /// This machine's caches, with the given instruction set and threads.
    pub fn new(isa: Isa, threads: usize) -> Self {
        static CACHES: LazyLock<Caches> = LazyLock::new(Caches::of_this_process);
        let Caches { per_core: cache, last_level: shared_cache } = *CACHES;
        // Handing work to a spinning thread and joining it takes about a microsecond.
        Self {
            isa,
            invariant: false,
            threads: threads.max(1),
            cache,
            shared_cache,
            grain: 6000,
            min_workers: 2,
            gpu: None,
            npu: None,
        }
    }

    /// Where a call's tensors must be.
    pub fn device(&self) -> Device {
        self.gpu.map(|gpu| gpu.device).or(self.npu.map(|npu| npu.device)).unwrap_or(Device::Cpu)
    }

    /// Whether `work` passes over so much memory that its results would leave the caches unread.
    #[doc(hidden)]
    pub fn streams(&self, work: Work) -> bool {
        work.bytes > self.shared_cache as f64
    }

    /// How many threads `work` can keep usefully busy.
    #[doc(hidden)]
    pub fn workers(&self, work: Work) -> usize {
        // One core's rough rates for each cycle. They only have to tell small jobs from large ones.
        let cycles = (work.bytes / 8.0).max(work.flops / 64.0);
        let busy = (cycles / self.grain as f64) as usize;
        if busy < self.min_workers { 1 } else { busy.clamp(1, self.threads.max(1)) }
    }
}

impl From<Gpu> for Hardware {
    fn from(gpu: Gpu) -> Self {
        Self { gpu: Some(gpu), ..Self::new(Isa::Scalar, 1) }
    }
}

impl From<Npu> for Hardware {
    fn from(npu: Npu) -> Self {
        Self { npu: Some(npu), ..Self::new(Isa::Scalar, 1) }
    }
}

/// How much a phase does. Counted in floats, which cannot overflow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Bytes read and written.
    pub bytes: f64,
    /// Floating-point operations.
    pub flops: f64,
}

impl Work {
    /// Work that only moves memory.
    pub fn bytes(bytes: usize) -> Self {
        Self { bytes: bytes as f64, flops: 0.0 }
    }
}

/// A parallel loop: `items` cut into `tasks` that differ by at most one item, for `workers` threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    /// How many things there are to do.
    pub items: usize,
    /// How many pieces the threads claim, one at a time.
    pub tasks: usize,
    /// The most threads that take part. Each has a scratch slot below this.
    pub workers: usize,
}

// For tilings and kernels.
#[doc(hidden)]
impl Split {
    /// Tasks for each worker: enough that one which is slowed or late leaves little undone.
    pub const TASKS_PER_WORKER: usize = 8;

    /// Shares items of equal cost, which together amount to `work`.
    pub fn even(items: usize, work: Work, hardware: &Hardware) -> Self {
        let workers = hardware.workers(work).min(items).max(1);
        let tasks = if workers == 1 { 1 } else { workers * Self::TASKS_PER_WORKER };
        Self { items, tasks: tasks.min(items), workers }
    }

    /// Makes each item a task.
    pub fn each(items: usize, workers: usize) -> Self {
        Self { items, tasks: items, workers: workers.min(items).max(1) }
    }

    /// The items of one task.
    pub fn range(&self, task: usize) -> Range<usize> {
        let (size, longer) = (self.items / self.tasks, self.items % self.tasks);
        task * size + task.min(longer)..(task + 1) * size + (task + 1).min(longer)
    }
}

/// The decisions of a `tiling` function.
pub trait Tiling: Any + Send + Sync {
    /// Bytes of workspace that the kernel takes.
    fn workspace(&self) -> usize {
        0
    }

    /// The parallel loops, in the order in which they run.
    fn phases(&self) -> Vec<Phase>;
}

/// One parallel loop of a plan, for people and tests to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Phase {
    /// What it does.
    pub name: &'static str,
    /// The kernel variant, or tiling key.
    pub kernel: &'static str,
    /// How it is shared. Where tasks depend on tensor contents, this is their upper bound.
    pub split: Split,
    /// Named block sizes.
    pub blocks: Vec<(&'static str, usize)>,
}

// For tilings.
#[doc(hidden)]
impl Phase {
    /// A phase with no block sizes.
    pub fn new(name: &'static str, kernel: &'static str, split: Split) -> Self {
        Self { name, kernel, split, blocks: Vec::new() }
    }

    /// Adds a block size.
    #[must_use]
    pub fn block(mut self, name: &'static str, size: usize) -> Self {
        self.blocks.push((name, size));
        self
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Split { tasks, workers, .. } = self.split;
        write!(f, "{}: kernel {}, tasks {tasks}, workers {workers}", self.name, self.kernel)?;
        self.blocks.iter().try_for_each(|(name, size)| write!(f, ", {name} {size}"))
    }
}
