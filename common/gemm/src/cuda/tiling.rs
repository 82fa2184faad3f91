//! Which tile a product gets, or whether it goes to the vendor's library.

use opwright_core::gpu::{Gpu, Grid};
use opwright_core::{DType, Layout, Phase, Region, Result, WorkspaceLayout, ensure};

use super::params::{FINISH_THREADS, PLAIN_TILES, PRODUCT_THREADS, ProductTile, TENSOR_TILES};
use crate::{Form, WeightShape};

/// What cuBLASLt asks for on Hopper.
pub(super) const LIBRARY_SCRATCH: usize = 32 << 20;

/// How rows are shared among the weights of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// There is one weight.
    One,
    /// Rows are sorted by group, and each group's end is given.
    Ends,
    /// Each row's group is given, and each row has a tile to itself.
    EachRow,
}

/// One product to plan.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// The bound on the rows that are multiplied.
    pub rows: usize,
    /// The weight.
    pub weight: WeightShape,
    /// Whose weight each row takes.
    pub grouping: Grouping,
    /// Whether the output is the activation of the first half of the sums, times the second half.
    pub gated: bool,
    /// Whether the sums need more than rounding, after a bias of their own type.
    pub finishes: bool,
}

/// The plan of one product.
pub struct Product {
    pub(super) problem: Problem,
    pub(super) grid: Grid,
    pub(super) column_tiles: usize,
    tile: ProductTile,
    pub(super) library: Option<Library>,
}

/// The route through the vendor's library. Our kernel takes what the library will not.
pub(super) struct Library {
    pub(super) scratch: Region<u8>,
    /// The `f32` sums, and the launch that finishes them.
    pub(super) finish: Option<(Region<f32>, Grid)>,
}

impl Problem {
    /// A dense product with no epilogue. Packed weights are refused: a [`Layer`](super::Layer) takes quantised ones.
    pub fn new(argument: &str, rows: usize, weight: &Layout) -> Result<Self> {
        let weight = WeightShape::new(argument, weight)?;
        ensure!(
            weight.form != Form::Packed,
            Unsupported,
            argument,
            "a plain weight, as this operator has no GPU kernel for packed ones",
            weight
        );
        Ok(Self { rows, weight, grouping: Grouping::One, gated: false, finishes: false })
    }

    /// Those of the output.
    pub fn columns(&self) -> usize {
        self.weight.columns >> u8::from(self.gated)
    }

    /// The rows that a tile should hold.
    pub(super) fn typical_rows(&self) -> usize {
        match self.grouping {
            Grouping::One => self.rows,
            // Groups are uneven, so it is half as much again as the mean.
            Grouping::Ends => self.rows.saturating_add(self.rows / 2).div_ceil(self.weight.groups.max(1)),
            Grouping::EachRow => 1,
        }
    }

    /// The most tiles of `height` that the rows can take.
    pub(super) fn row_tiles(&self, height: usize) -> usize {
        match self.grouping {
            Grouping::One => self.rows.div_ceil(height),
            // Each group, and the zeros after them, may end in a part of a tile.
            Grouping::Ends => (self.rows / height + self.weight.groups + 1).min(self.rows),
            Grouping::EachRow => self.rows,
        }
    }
}

impl Product {
    /// Chooses the route and the tile, and reserves what they need.
    pub fn new(problem: Problem, gpu: &Gpu, workspace: &mut WorkspaceLayout) -> Self {
        let Problem { rows, weight, grouping, gated, .. } = problem;
        let tiles: &[_] =
            if gpu.tensor_cores && weight.dtype != DType::F32 { &TENSOR_TILES } else { &PLAIN_TILES };
        let typical = problem.typical_rows();
        let suits = |(_, tile): &(usize, ProductTile)| {
            tile.shared_memory() <= gpu.shared_memory
                && (!tile.warpgroup || gpu.warpgroups && gpu.experimental)
        };
        // The first that holds them, or else the first of the tallest.
        let (variant, tile) = (tiles.iter().copied().enumerate().filter(suits))
            .min_by_key(|(_, tile)| typical.saturating_sub(tile.rows as usize))
            .unwrap_or((0, tiles[0]));

        let column_tiles = problem.columns().div_ceil(tile.columns as usize >> u8::from(gated));
        let row_tiles = problem.row_tiles(tile.rows as usize);
        let grid =
            Grid::new(row_tiles.saturating_mul(column_tiles), PRODUCT_THREADS as usize).variant(variant);

        // While the weight only streams, one fused launch beats two, if it fills the device.
        let finishes = problem.finishes || gated;
        let fused = finishes && rows <= tiles[0].rows as usize && grid.blocks >= gpu.multiprocessors;
        let suits =
            gpu.blas && grouping == Grouping::One && weight.form != Form::Scattered && weight.inner > 0;
        let library = (suits && !fused && grid.blocks > 0).then(|| Library {
            scratch: workspace.reserve(&[LIBRARY_SCRATCH]),
            finish: finishes.then(|| {
                let threads = rows.saturating_mul(problem.columns().div_ceil(4));
                (workspace.reserve(&[rows, weight.columns]), Grid::covering(threads, FINISH_THREADS))
            }),
        });
        Self { problem, grid, column_tiles, tile, library }
    }

    /// Its launches.
    pub fn phases(&self, name: &'static str) -> Vec<Phase> {
        let Some(library) = &self.library else {
            let tile = self.tile;
            let phase =
                self.grid.phase(name, if tile.warpgroup { "warpgroup_tiles" } else { "pipelined_tiles" });
            let sizes = [("rows", tile.rows), ("columns", tile.columns), ("stages", tile.stages)];
            return vec![
                sizes.into_iter().fold(phase, |phase, (name, size)| phase.block(name, size as usize)),
            ];
        };
        let finish = library.finish.map(|(_, grid)| grid.phase("finish the sums", "epilogue"));
        [Grid::new(1, 1).phase(name, "cublaslt")].into_iter().chain(finish).collect()
    }
}

impl ProductTile {
    fn shared_memory(&self) -> usize {
        (self.stages * (self.rows + self.columns) * (self.depth + 16)) as usize
    }
}
