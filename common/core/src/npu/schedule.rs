//! What a `tiling` function for an NPU fills in.

use std::any::Any;
use std::ops::Range;

use super::{Buffers, Memory, Npu, Tiles};
use crate::dtype::DType;
use crate::ensure;
use crate::error::{Result, alternatives};
use crate::layout::Layout;
use crate::tiling::{Phase, Split, Tiling};
use crate::workspace::{Region, WorkspaceLayout};

/// One launch of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// What it does.
    pub name: &'static str,
    /// The name that `OW_KERNEL` gives the kernel.
    pub kernel: &'static str,
    /// The dtype that picks the kernel's variant, if it has several. Its code is the tiling key.
    pub key: Option<DType>,
    /// The tiling data.
    pub tiles: Tiles,
}

/// A dense tensor in the workspace.
#[derive(Clone, Copy, Debug)]
pub struct Temporary {
    pub(super) region: Region<u8>,
    /// Its dtype and shape.
    pub layout: Layout,
}

/// The launches of one call, in order, and the workspace that they share.
pub struct Schedule {
    /// What they are planned for.
    pub npu: Npu,
    launches: Vec<Launch>,
    workspace: WorkspaceLayout,
}

impl Tiles {
    /// How many tiles there are.
    pub fn count(&self) -> usize {
        self.rows.div_ceil(self.tile_rows.into()).saturating_mul(self.columns.div_ceil(self.tile_columns))
            as usize
    }

    /// The rows and columns of each tile of one core.
    pub fn of_core(&self, core: usize) -> impl Iterator<Item = [Range<u64>; 2]> {
        let (height, width) = (u64::from(self.tile_rows), self.tile_columns);
        (core as u64..self.count() as u64).step_by(self.cores.max(1) as usize).map(move |tile| {
            let across = self.columns.div_ceil(width);
            let (row, column) = (tile / across * height, tile % across * width);
            [row..self.rows.min(row + height), column..self.columns.min(column + width)]
        })
    }
}

impl Buffers {
    /// The bytes that they take of one memory.
    pub fn bytes(&self, memory: Memory) -> usize {
        let [double, single] = match memory {
            Memory::Ub => [self.input + self.output + self.drain, self.scratch],
            Memory::L1 => [self.left_l1 + self.right_l1, 0],
            Memory::L0a => [self.left, 0],
            Memory::L0b => [self.right, 0],
            Memory::L0c => [self.sums, 0],
        };
        2 * double as usize + single as usize
    }
}

impl Launch {
    /// As a plan prints it: a task is a tile, a worker a core, and a memory has the bytes that are used of it.
    pub(crate) fn phase(&self) -> Phase {
        let (tiles, count) = (&self.tiles, self.tiles.count());
        let split = Split { items: count, tasks: count, workers: tiles.cores as usize };
        let mut phase = Phase::new(self.name, self.kernel, split);
        phase.blocks.extend(self.key.map(|dtype| ("tiling key", dtype as usize)));
        phase.blocks.extend([("rows", tiles.tile_rows as usize), ("columns", tiles.tile_columns as usize)]);
        let used = Memory::ALL.map(|memory| (memory.name(), tiles.buffers.bytes(memory)));
        phase.blocks.extend(used.into_iter().filter(|&(_, bytes)| bytes > 0));
        phase
    }
}

impl Schedule {
    pub(crate) fn new(npu: Npu) -> Self {
        Self { npu, launches: Vec::new(), workspace: WorkspaceLayout::default() }
    }

    /// Adds a launch. One with no tiles does nothing, and is not listed.
    pub fn add(&mut self, launch: Launch) -> Launch {
        self.launches.extend((launch.tiles.count() > 0).then_some(launch));
        launch
    }

    /// Reserves a tensor in the workspace.
    pub fn reserve(&mut self, dtype: DType, shape: &[usize]) -> Result<Temporary> {
        let layout = Layout::new(dtype, shape)?.on(self.npu.device);
        Ok(Temporary { region: self.workspace.reserve(&[layout.bytes()]), layout })
    }

    /// Refuses a tensor that the vector unit cannot compute on.
    pub fn expect_vector(&self, argument: &str, tensor: &Layout) -> Result<()> {
        let (soc, dtypes) = (self.npu.soc, self.npu.soc.vector_dtypes());
        let alike = |dtype: &DType| dtype.is_float() == tensor.dtype().is_float();
        let expected = || alternatives(&dtypes.iter().copied().filter(alike).collect::<Vec<_>>());
        ensure!(
            dtypes.contains(&tensor.dtype()),
            Unsupported,
            argument,
            format!("{} on {soc}", expected()),
            tensor
        );
        Ok(())
    }

    /// Refuses a tensor that the cube unit cannot multiply.
    pub fn expect_cube(&self, argument: &str, tensor: &Layout) -> Result<()> {
        let (soc, dtypes) = (self.npu.soc, self.npu.soc.cube_dtypes());
        ensure!(!dtypes.is_empty(), Unsupported, "soc", "one whose cube unit keeps its sums in f32", soc);
        let expected = || format!("{} for the cube unit of {soc}", alternatives(dtypes));
        ensure!(dtypes.contains(&tensor.dtype()), Unsupported, argument, expected(), tensor);
        Ok(())
    }
}

/// A schedule, and what the operator's `tiling` returned for its kernel.
pub(crate) struct Scheduled(pub(crate) Schedule, pub(crate) Box<dyn Any + Send + Sync>);

impl Scheduled {
    pub(crate) fn of(tiling: &dyn Any) -> Option<&Self> {
        tiling.downcast_ref()
    }

    pub(crate) fn launches(&self) -> &[Launch] {
        &self.0.launches
    }
}

impl Tiling for Scheduled {
    fn workspace(&self) -> usize {
        self.0.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.launches().iter().map(Launch::phase).collect()
    }
}
