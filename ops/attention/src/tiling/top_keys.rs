//! Choosing keys. For each block of tokens, one loop scores tiles of tokens by chunks of keys, and a second selects
//! from each token's scores. No sum depends on the cut.

use opwright_core::{Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, WorkspaceLayout};
use opwright_gemm::tile::{Format, PanelsRegion, RowsRegion};

use super::geometry::Extents;
use super::scratch::{TILE_WIDTH, TileRow};
use crate::TopKeys;

/// The rows of `q` that share one packed copy of each tile of keys.
const TILE_ROWS: usize = 512;
/// Keys in a task.
pub(crate) const CHUNK: usize = 16 * TILE_WIDTH;

pub(crate) struct TopKeysTiling {
    pub(crate) extents: Extents,
    /// Tokens in a block, and in a tile.
    pub(crate) block: usize,
    pub(crate) tile: usize,
    pub(crate) workers: usize,
    /// A row for each token of a block, as long as a sequence can be.
    pub(crate) scores: Region<f32>,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: ScoreScratch,
    /// A copy of one token's scores. It takes turns with `scratch`.
    pub(crate) ranks: Region<u32>,
    workspace: WorkspaceLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct ScoreScratch {
    pub(crate) format: Format,
    pub(crate) queries: RowsRegion,
    pub(crate) weights: Region<f32>,
    pub(crate) keys: RowsRegion,
    pub(crate) panels: PanelsRegion,
    /// A row for each head of one token.
    pub(crate) products: Region<TileRow>,
    pub(crate) gathered: Region<u8>,
}

pub(crate) fn top_keys(args: &TopKeys<Layout>, _: &[Layout], hardware: &Hardware) -> Result<TopKeysTiling> {
    let &[pages, page_size, size] = args.k_cache.shape() else { unreachable!("it has been checked") };
    let keys = args.k_cache.reshape(&[pages, page_size, 1, size])?;
    let extents = Extents::new(&args.spec(keys, keys.slice(3, 0..0)?.0));
    let heads = extents.group;
    let longest = extents.longest.keys;
    let workers = hardware.workers(extents.work());

    // The scores take as much as the workers' caches, or one tile's rows.
    let tile = (TILE_ROWS / heads.max(1)).clamp(1, TILE_WIDTH).min(extents.queries);
    let by_cache = workers * hardware.cache / size_of::<f32>() / longest.max(1);
    let block = (by_cache - by_cache % tile).max(tile).min(extents.queries);

    let format = Format::new(hardware.isa, extents.stored);
    let [mut scoring, mut selecting] = [WorkspaceLayout::default(); 2];
    let scratch = ScoreScratch {
        format,
        queries: format.reserve_rows(&mut scoring, tile * heads, size),
        weights: scoring.reserve(&[tile, heads]),
        keys: format.reserve_rows(&mut scoring, TILE_WIDTH, size),
        panels: format.reserve_panels(&mut scoring, TILE_WIDTH, format.padded(size)),
        products: scoring.reserve(&[heads]),
        gathered: scoring.reserve(&[TILE_WIDTH, extents.gathered_bytes()]),
    };
    let ranks = selecting.reserve(&[longest]);
    let mut workspace = WorkspaceLayout::default();
    Ok(TopKeysTiling {
        extents,
        block,
        tile,
        workers,
        scores: workspace.reserve(&[block, longest]),
        slots: workspace.reserve_slots(workers, scoring.max(selecting)),
        scratch,
        ranks,
        workspace,
    })
}

impl TopKeysTiling {
    /// For so many tokens, of which none has more scores than `keys`.
    pub(crate) fn score_split(&self, tokens: usize, keys: usize) -> Split {
        Split::each(tokens.div_ceil(self.tile).saturating_mul(keys.div_ceil(CHUNK)), self.workers)
    }

    pub(crate) fn select_split(&self, tokens: usize) -> Split {
        Split {
            tasks: tokens.min(self.workers * Split::TASKS_PER_WORKER),
            ..Split::each(tokens, self.workers)
        }
    }
}

impl Tiling for TopKeysTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    /// Those of one block.
    fn phases(&self) -> Vec<Phase> {
        let split = self.score_split(self.block, self.extents.longest.keys);
        vec![
            Phase::new("score", "tiles", split).block("tokens", self.tile).block("keys", CHUNK),
            Phase::new("select", "quickselect", self.select_split(self.block)),
        ]
    }
}
