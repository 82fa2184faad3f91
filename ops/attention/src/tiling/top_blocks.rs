//! Choosing blocks. An item is one KV head of a tile of tokens, which it scores and then selects for. No sum depends on the cut.

use opwright_core::{Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, WorkspaceLayout};
use opwright_gemm::tile::{Format, PanelsRegion, RowsRegion};

use super::geometry::Extents;
use super::scratch::{TILE_WIDTH, TileRow};
use crate::host::top_blocks::{LowerRanking, Ranking};

/// The query rows that share one packed copy of each tile of keys.
const TILE_ROWS: usize = 128;

pub(crate) struct TopBlocksTiling {
    pub(crate) extents: Extents,
    /// Tokens in a tile.
    pub(crate) tile: usize,
    pub(crate) split: Split,
    pub(crate) slots: SlotsRegion,
    pub(crate) scratch: RankScratch,
    workspace: WorkspaceLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct RankScratch {
    pub(crate) format: Format,
    pub(crate) queries: RowsRegion,
    pub(crate) minus_lse: Region<f32>,
    pub(crate) keys: RowsRegion,
    pub(crate) panels: PanelsRegion,
    pub(crate) products: Region<TileRow>,
    pub(crate) gathered: Region<u8>,
    /// A row for each token of a tile, as long as a sequence can be.
    pub(crate) probabilities: Region<f32>,
    /// One token's blocks.
    pub(crate) candidates: Region<u64>,
}

impl Ranking<Layout> {
    /// The most blocks of a sequence that have to be ranked. Any others score zero, and lose their ties.
    pub(crate) fn most_candidates(&self) -> usize {
        let reached = Extents::new(&self.spec).longest.keys.div_ceil(self.block_size / self.stride) + 1;
        let scored = if self.block_ends.is_some() { reached.max(self.count) } else { reached };
        scored.max(self.forced.map_or(0, |forced| forced.width()))
    }
}

pub(crate) fn top_blocks(
    args: &impl LowerRanking<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<TopBlocksTiling> {
    let ranking = args.ranking();
    let extents = Extents::new(&ranking.spec);
    let Extents { group, size, longest, .. } = extents;
    let tile = (TILE_ROWS / group).min(longest.queries).clamp(1, TILE_WIDTH);
    let items = extents.queries.div_ceil(tile) * extents.kv_heads;
    let split = Split::even(items, Extents { value_size: 0, ..extents }.work(), hardware);

    let format = Format::new(hardware.isa, extents.stored);
    let mut slot = WorkspaceLayout::default();
    let scratch = RankScratch {
        format,
        queries: format.reserve_rows(&mut slot, tile * group, size),
        minus_lse: slot.reserve(&[tile, group]),
        keys: format.reserve_rows(&mut slot, TILE_WIDTH, size),
        panels: format.reserve_panels(&mut slot, TILE_WIDTH, format.padded(size)),
        products: slot.reserve(&[tile, group]),
        gathered: slot.reserve(&[TILE_WIDTH, extents.gathered_bytes()]),
        probabilities: slot.reserve(&[tile, longest.keys]),
        candidates: slot.reserve(&[ranking.most_candidates()]),
    };
    let mut workspace = WorkspaceLayout::default();
    Ok(TopBlocksTiling {
        extents,
        tile,
        split,
        slots: workspace.reserve_slots(split.workers, slot),
        scratch,
        workspace,
    })
}

impl Tiling for TopBlocksTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![
            Phase::new("score and select", "tiles", self.split)
                .block("tokens", self.tile)
                .block("keys", TILE_WIDTH),
        ]
    }
}
