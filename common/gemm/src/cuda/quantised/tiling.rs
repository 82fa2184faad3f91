//! How the blocks of a quantised product share out the rows, the panels and K.

use opwright_core::gpu::{Gpu, Grid, LANES, VECTOR};
use opwright_core::{DType, Phase, Region, WorkspaceLayout};

use crate::blocks::{BLOCKS, SUPERBLOCK};
use crate::cuda::params::{
    ACTIVATION_TERM_BYTES, LEVEL_CODES, PREPARE_TEAMS, PackedFormat, QUANTISED_DECLARED_BYTES,
    QUANTISED_STAGES, QUANTISED_TILES, QuantisedTile, TeamLayout,
};
use crate::cuda::{Grouping, Problem};
use crate::format::PANEL;

const STAGES: usize = QUANTISED_STAGES as usize;
/// Of one channel in one group: a scale and a minimum.
const SCALE_BYTES: usize = 2 * size_of::<f32>();

/// The plan of one product with a quantised weight.
pub(in crate::cuda) struct QuantisedProduct {
    pub(super) problem: Problem,
    pub(super) format: PackedFormat,
    /// The type of the prepared rows' values.
    pub(super) values: DType,
    pub(super) teams: TeamLayout,
    pub(super) grid: Grid,
    pub(super) column_tiles: usize,
    /// The prepared rows and their launch, unless each block prepares its one row itself.
    pub(super) prepare: Option<(Region<u8>, Grid)>,
}

/// One way to make up a block.
#[derive(Clone, Copy)]
struct Block {
    variant: usize,
    rows: usize,
    panels: usize,
    splits: usize,
}

/// What the choice of a block depends on.
struct Planner<'a> {
    problem: &'a Problem,
    format: &'a PackedFormat,
    gpu: &'a Gpu,
    /// Of one superblock of one prepared row.
    row_bytes: usize,
}

impl Planner<'_> {
    fn superblocks(&self) -> usize {
        self.format.layout.superblocks as usize
    }

    /// The panels of the weight for each of the output.
    fn sides(&self) -> usize {
        1 + usize::from(self.problem.gated)
    }

    fn column_tiles(&self, block: Block) -> usize {
        self.problem.columns().div_ceil(block.panels / self.sides() * PANEL)
    }

    fn blocks(&self, block: Block) -> usize {
        self.problem
            .row_tiles(QUANTISED_TILES[block.variant].rows as usize)
            .saturating_mul(self.column_tiles(block))
    }

    /// The layout of its shared memory, and its size.
    fn memory(&self, Block { rows, panels, splits, .. }: Block) -> (TeamLayout, usize) {
        let teams = panels * splits;
        let weights_at = teams * (BLOCKS << self.format.group_log) * PANEL * SCALE_BYTES;
        let activations_at = weights_at + teams * STAGES * self.format.layout.stage_bytes();
        let sums = splits * rows * (panels * PANEL * size_of::<f32>() + VECTOR);
        let layout = TeamLayout {
            panels: panels as u32,
            splits: splits as u32,
            rows: rows as u32,
            weights_at: weights_at as u32,
            activations_at: activations_at as u32,
        };
        (layout, sums.max(activations_at + splits * STAGES * rows * self.row_bytes))
    }

    fn fits(&self, block: Block) -> bool {
        QUANTISED_DECLARED_BYTES as usize + self.memory(block).1 <= self.gpu.shared_memory
    }

    /// The best block of one variant, or its smallest if none fits. None of these choices has been timed.
    fn block(&self, variant: usize) -> Block {
        let QuantisedTile { rows, most_teams, blocks } = QUANTISED_TILES[variant];
        let most_rows = if self.problem.grouping == Grouping::EachRow { 1 } else { self.problem.rows };
        // Only a single tile of rows can do with less room.
        let rows = if variant == 0 { most_rows.clamp(1, rows as usize) } else { rows as usize };
        let all_panels = self.problem.columns().div_ceil(PANEL).max(1) * self.sides();
        let most_teams = most_teams as usize;
        let panels = all_panels.min(most_teams).next_power_of_two();
        let mut block = Block { variant, rows, panels, splits: 1 };

        // Each block reads its rows anew, so with fewer panels than this they would outweigh the weight.
        let least_panels = (rows / 8).min(4).max(self.sides());
        let enough = self.gpu.multiprocessors * blocks as usize;
        while block.panels > least_panels && self.blocks(block) < enough {
            block.panels /= 2;
        }
        while 2 * block.splits * block.panels <= most_teams && block.splits < self.superblocks() {
            block.splits *= 2;
        }
        while !self.fits(block) && block.splits * block.panels > self.sides() {
            if block.splits > 1 {
                block.splits /= 2;
            } else {
                block.panels /= 2;
            }
        }
        block
    }
}

impl QuantisedProduct {
    /// Chooses the blocks, and reserves room for the prepared rows.
    pub(in crate::cuda) fn new(problem: Problem, gpu: &Gpu, workspace: &mut WorkspaceLayout) -> Self {
        let format = PackedFormat::new(problem.weight.coding.expect("it is quantised"), problem.weight.inner);
        let values = if format.codes == LEVEL_CODES { DType::I8 } else { problem.weight.dtype };
        let row_bytes = SUPERBLOCK * values.size() + ACTIVATION_TERM_BYTES as usize;
        let planner = Planner { problem: &problem, format: &format, gpu, row_bytes };

        let has_prefill = gpu.tensor_cores && values != DType::F32;
        let tiles = &QUANTISED_TILES[..QUANTISED_TILES.len() - usize::from(!has_prefill)];
        let holds = |tile: &QuantisedTile| problem.typical_rows() <= tile.rows as usize;
        let wanted = tiles.iter().position(holds).unwrap_or(tiles.len() - 1);
        let mut larger = (1..=wanted).rev().map(|variant| planner.block(variant));
        let block = larger.find(|&block| planner.fits(block)).unwrap_or_else(|| planner.block(0));

        let (teams, shared) = planner.memory(block);
        let mut grid =
            Grid::new(planner.blocks(block), block.panels * block.splits * LANES).variant(block.variant);
        grid.shared = shared;
        let superblocks = planner.superblocks();
        let prepare = (block.rows > 1 && superblocks > 0 && grid.blocks > 0).then(|| {
            let threads = superblocks.min(PREPARE_TEAMS as usize) * LANES;
            (workspace.reserve(&[superblocks, problem.rows, row_bytes]), Grid::new(problem.rows, threads))
        });
        Self { problem, format, values, teams, grid, column_tiles: planner.column_tiles(block), prepare }
    }

    /// Its launches.
    pub(in crate::cuda) fn phases(&self, name: &'static str) -> Vec<Phase> {
        let prepare = self.prepare.map(|(_, grid)| grid.phase("prepare the rows", "block_of_row"));
        let product = (self.grid.phase(name, "quantised_panels"))
            .block("rows", self.teams.rows as usize)
            .block("panels", self.teams.panels as usize)
            .block("splits", self.teams.splits as usize);
        prepare.into_iter().chain([product]).collect()
    }
}
