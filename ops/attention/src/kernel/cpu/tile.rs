//! A tile of scores, with a key in each row and a query row in each lane: its extent and its masking, for the
//! prefill kernel and for the backward pass.

use std::ops::Range;

use opwright_gemm::tile::Format;
use opwright_simd::{LANES, Simd, Span, Vector, dispatch};

use super::problem::{KvHead, Problem};
use super::scoring::hide_outside;
use super::{blocks, overlap};
use crate::tiling::scratch::{PREFILL_KEYS, TILE_VECTORS, TileRow};

/// Some query rows, and the keys of one block that any of them can see.
pub(super) struct Tile<'a> {
    pub(super) kv: KvHead<'a>,
    pub(super) query_rows: Range<usize>,
    pub(super) keys: Range<usize>,
}

impl<'a> Tile<'a> {
    /// `None` if it hides everything. Otherwise its mask, if there is one, has been put in `mask`.
    pub(super) fn new(
        problem: &Problem,
        format: &Format,
        kv: KvHead<'a>,
        query_rows: Range<usize>,
        block: Range<usize>,
        mask: &mut [TileRow],
    ) -> Option<Self> {
        let keys = aligned(format, overlap(kv.sequence.geometry.visible_to_any(&query_rows), block));
        let tile = Self { kv, query_rows, keys };
        (!tile.keys.is_empty() && (!kv.sequence.is_masked || tile.load_mask(problem, mask))).then_some(tile)
    }

    /// How many vectors of each row are in use.
    pub(super) fn vectors(&self) -> usize {
        self.query_rows.len().div_ceil(LANES)
    }

    /// Transposes the mask, and returns whether it leaves anything visible.
    fn load_mask(&self, problem: &Problem, mask: &mut [TileRow]) -> bool {
        let mut rows = [[0.0; PREFILL_KEYS + LANES]; LANES];
        let mask = &mut mask[..self.keys.len()];
        dispatch!(problem.token, |simd| {
            let hidden = simd.splat(f32::NEG_INFINITY);
            let mut highest = hidden;
            for (index, query_rows) in blocks(self.query_rows.clone(), LANES).enumerate() {
                for (to, query_row) in rows.iter_mut().zip(query_rows.clone()) {
                    if let Some(row) = problem.mask(self.kv, query_row) {
                        row.write(simd, self.keys.clone(), to);
                    }
                }
                for (to, at) in mask.chunks_mut(LANES).zip((0..PREFILL_KEYS).step_by(LANES)) {
                    let mut square = [simd.zero(); LANES];
                    for (lane, vector) in square.iter_mut().enumerate() {
                        *vector = Span::from(&rows[lane.min(query_rows.len() - 1)][..]).load(simd, at);
                    }
                    Vector::transpose(&mut square);
                    for (to, vector) in to.iter_mut().zip(square) {
                        set_lanes(simd, to, index, vector);
                        highest = Vector::select(vector.equal(hidden), highest, simd.zero());
                    }
                }
            }
            highest.reduce_max() == 0.0
        })
    }

    /// Applies the cap, the mask and the causal edges to one vector of every row, unless it has none of them.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(
        &self,
        simd: S,
        problem: &Problem,
        index: usize,
        scores: &mut [TileRow],
        mask: &[TileRow],
    ) {
        let visible = |lane: usize| {
            let query_row = (self.query_rows.start + index * LANES + lane).min(self.query_rows.end - 1);
            overlap(self.kv.sequence.geometry.visible(query_row), self.keys.clone())
        };
        let has_edge = visible(0) != self.keys || visible(LANES - 1) != self.keys;
        if !(has_edge || self.kv.sequence.is_masked || problem.scoring.adjusts()) {
            return;
        }
        let (mut starts, mut ends) = ([0.0; LANES], [PREFILL_KEYS as f32; LANES]);
        for lane in 0..if has_edge { LANES } else { 0 } {
            let keys = visible(lane);
            starts[lane] = (keys.start - self.keys.start) as f32;
            ends[lane] = (keys.end - self.keys.start) as f32;
        }
        let bounds = [simd.vector(starts), simd.vector(ends)];
        let mask = if self.kv.sequence.is_masked { mask } else { &[] };
        for (key, row) in scores[..self.keys.len()].iter_mut().enumerate() {
            let mut added = None;
            if let Some(mask) = mask.get(key) {
                added = Some(lanes(simd, mask, index));
            }
            let score = problem.scoring.adjust(simd, lanes(simd, row, index), added);
            set_lanes(simd, row, index, hide_outside(simd, score, simd.splat(key as f32), bounds));
        }
    }
}

/// One vector of a row. The remainder tells the compiler that it is in bounds.
#[inline(always)]
pub(super) fn lanes<S: Simd>(simd: S, row: &TileRow, index: usize) -> S::Vector {
    simd.vector(row.as_chunks().0[index % TILE_VECTORS])
}

#[inline(always)]
pub(super) fn set_lanes<S: Simd>(_: S, row: &mut TileRow, index: usize, vector: S::Vector) {
    row.as_chunks_mut().0[index % TILE_VECTORS] = vector.to_array();
}

/// Starts a range that is not empty where a sum over keys can. bf16 goes in pairs even where it is not summed over.
pub(super) fn aligned(format: &Format, keys: Range<usize>) -> Range<usize> {
    if keys.is_empty() { keys } else { keys.start & !(format.k_multiple().max(2) - 1)..keys.end }
}
