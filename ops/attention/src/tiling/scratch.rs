//! The sizes of the tiles, and the memory that each kernel takes from its worker's slot.

use opwright_core::{Region, WorkspaceLayout};
use opwright_gemm::tile::{Format, Line, PanelsRegion, RowsRegion, TransposedRegion};
use opwright_simd::LANES;

use super::geometry::Extents;

/// The query rows of a prefill tile. Keys in decoding, and features, are also taken this many at a time.
pub(crate) const TILE_WIDTH: usize = 64;
pub(crate) const TILE_VECTORS: usize = TILE_WIDTH / LANES;
/// One row of a tile of scores or of sums.
pub(crate) type TileRow = [f32; TILE_WIDTH];

/// The most query rows of the decode kernel. One more, and the prefill kernel has a vector to fill.
pub(crate) const DECODE_ROWS: usize = LANES;
/// Keys in a block of the decode kernel. A longer one would start a short sequence's prefetching too late.
pub(crate) const DECODE_KEYS: usize = 128;
/// Keys in a block of the prefill kernel: a multiple of every microkernel's rows, and of every
/// [`Format::k_multiple`]. The sums are reloaded once for each block.
pub(crate) const PREFILL_KEYS: usize = 192;
/// The most tiles of query rows that share one copy of each block of keys.
pub(crate) const MOST_TILES: usize = 8;

/// It has a row of each kind for every query row of the heads that are taken together.
#[derive(Clone, Copy)]
pub(crate) struct DecodeScratch {
    pub(crate) queries: RowsRegion,
    pub(crate) states: Region<[[f32; LANES]; 2]>,
    pub(crate) scores: Region<TileRow>,
    pub(crate) weights: Region<[f32; DECODE_KEYS]>,
    pub(crate) values: Region<u8>,
    pub(crate) sums: Region<TileRow>,
    pub(crate) gathered: Region<u8>,
    pub(crate) mask: Region<f32>,
}

impl DecodeScratch {
    pub(super) fn reserve(
        slot: &mut WorkspaceLayout,
        extents: &Extents,
        heads: usize,
        query_rows: usize,
    ) -> Self {
        let rows = heads * query_rows;
        Self {
            queries: RowsRegion::reserve(slot, rows, extents.size),
            states: slot.reserve(&[rows]),
            scores: slot.reserve(&[DECODE_KEYS / TILE_WIDTH, query_rows]),
            weights: slot.reserve(&[rows]),
            values: slot.reserve(&[DECODE_KEYS, TILE_WIDTH, extents.stored.size()]),
            sums: slot.reserve(&[extents.value_size.div_ceil(TILE_WIDTH), rows]),
            gathered: slot.reserve(&[DECODE_KEYS, extents.gathered_bytes()]),
            mask: slot.reserve(&[DECODE_KEYS + LANES]),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct PrefillScratch {
    pub(crate) format: Format,
    pub(crate) queries: PanelsRegion,
    /// For each tile of query rows, its running maxima and totals above its sums.
    pub(crate) states: Region<TileRow>,
    pub(crate) keys: RowsRegion,
    pub(crate) values: TransposedRegion,
    pub(crate) mask: Region<TileRow>,
    pub(crate) scores: Region<TileRow>,
    pub(crate) weights: PanelsRegion,
    pub(crate) results: Region<Line>,
    pub(crate) gathered: Region<u8>,
    pub(crate) scales: Region<f32>,
}

impl PrefillScratch {
    pub(super) fn reserve(
        slot: &mut WorkspaceLayout,
        extents: &Extents,
        tiles: usize,
        format: Format,
        masked: bool,
    ) -> Self {
        Self {
            format,
            queries: format.reserve_panels(slot, tiles * TILE_WIDTH, format.padded(extents.size)),
            states: slot.reserve(&[tiles, extents.value_size + 2]),
            keys: format.reserve_rows(slot, PREFILL_KEYS, extents.size),
            values: format.reserve_transposed(slot, extents.value_size, PREFILL_KEYS),
            mask: slot.reserve(&[usize::from(masked), PREFILL_KEYS]),
            scores: slot.reserve(&[PREFILL_KEYS]),
            weights: format.reserve_panels(slot, TILE_WIDTH, PREFILL_KEYS),
            results: slot.reserve(&[LANES, extents.value_size.div_ceil(LANES) | 1]),
            gathered: slot.reserve(&[PREFILL_KEYS, extents.gathered_bytes()]),
            scales: slot.reserve(&[2, PREFILL_KEYS]),
        }
    }
}
