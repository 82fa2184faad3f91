//! The kernel for many query rows, which is bound by arithmetic.
//!
//! Both products are computed transposed, with a query row in each lane:
//!
//! ```text
//! scores[key, query]    = keys[key, :]      . queries[:, query]
//! sums[feature, query] += values[:, feature] . weights[:, query]
//! ```
//!
//! The softmax then runs down the rows with no reduction across lanes, and writes its weights straight into
//! panels. Blocks of keys and tiles of query rows start at fixed multiples, so a query row is summed the same way
//! whichever task it falls in.

use std::ops::Range;

use opwright_core::Arena;
use opwright_gemm::tile::{Format, Kernel, Line, PanelBuffer, RowBuffer, Start, TransposedBuffer};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::blocks;
use super::cache::Side;
use super::finish::Partials;
use super::mask::clear;
use super::problem::{KvHead, Problem};
use super::scoring::Scoring;
use super::tile::{Tile, aligned, lanes, set_lanes};
use crate::tiling::scratch::{MOST_TILES, PREFILL_KEYS, PrefillScratch, TILE_VECTORS, TILE_WIDTH, TileRow};

/// The rows of a tile's state that come before its sums.
const GREATEST: usize = 0;
const TOTAL: usize = 1;
const SUMS: usize = 2;

pub(super) struct Prefill<'a> {
    problem: &'a Problem<'a>,
    format: Format,
    kernel: &'a Kernel,
    queries: PanelBuffer<'a>,
    states: &'a mut [TileRow],
    keys: RowBuffer<'a>,
    values: TransposedBuffer<'a>,
    mask: &'a mut [TileRow],
    scores: &'a mut [TileRow],
    weights: PanelBuffer<'a>,
    /// A vector's query rows, each of as many lines as the values' features fill.
    results: &'a mut [Line],
    gathered: SpanMut<'a, u8>,
    /// The factors of the staged keys and values, if `has_scales`.
    scales: &'a mut [[f32; PREFILL_KEYS]],
    has_scales: bool,
}

impl<'a> Prefill<'a> {
    pub(super) fn new<'s: 'a>(
        problem: &'a Problem,
        kernel: &'a Kernel,
        scratch: &PrefillScratch,
        slot: &mut Arena<'s>,
    ) -> Self {
        Self {
            problem,
            format: scratch.format,
            kernel,
            queries: scratch.queries.take(slot),
            states: slot.take(scratch.states),
            keys: scratch.keys.take(slot),
            values: scratch.values.take(slot),
            mask: slot.take(scratch.mask),
            scores: slot.take(scratch.scores),
            weights: scratch.weights.take(slot),
            results: slot.take(scratch.results),
            gathered: slot.take(scratch.gathered).into(),
            scales: slot.take(scratch.scales).as_chunks_mut().0,
            has_scales: false,
        }
    }

    /// Emits each query row's softmax over `keys`.
    pub(super) fn attend(
        &mut self,
        kv: KvHead,
        query_rows: Range<usize>,
        keys: Range<usize>,
        emit: &mut dyn FnMut(KvHead, &Partials),
    ) {
        let tiles = || blocks(query_rows.clone(), TILE_WIDTH).enumerate();
        for (index, query_rows) in tiles() {
            self.begin(kv, index, query_rows);
        }
        // Whether each tile has sums yet.
        let mut has_sums = [false; MOST_TILES];
        for block in blocks(aligned(&self.format, keys), PREFILL_KEYS) {
            let mut staged = false;
            for (index, query_rows) in tiles() {
                let Some(tile) =
                    Tile::new(self.problem, &self.format, kv, query_rows, block.clone(), self.mask)
                else {
                    continue;
                };
                if !std::mem::replace(&mut staged, true) {
                    self.stage(kv, block.clone());
                }
                self.absorb(index, &tile, tile.keys.start - block.start, has_sums[index]);
                has_sums[index] = true;
            }
        }
        for (index, query_rows) in tiles() {
            if !has_sums[index] {
                let rows = self.state_rows(index);
                self.states[rows][SUMS..].fill([0.0; TILE_WIDTH]);
            }
            self.end(kv, index, query_rows, emit);
        }
    }

    fn state_rows(&self, index: usize) -> Range<usize> {
        let rows = SUMS + self.problem.extents.value_size;
        index * rows..(index + 1) * rows
    }

    /// Packs a tile's queries, by way of the buffer for keys, and starts its softmax.
    fn begin(&mut self, kv: KvHead, index: usize, query_rows: Range<usize>) {
        let problem = self.problem;
        let columns = index * TILE_WIDTH..index * TILE_WIDTH + query_rows.len();
        problem.stage_queries(kv, &query_rows, self.format.dtype(), &mut self.keys, 0);
        self.queries.pack_rows_as_columns(
            self.kernel,
            &self.keys,
            columns,
            self.format.padded(problem.extents.size),
        );
        let rows = self.state_rows(index);
        self.states[rows.clone()][TOTAL] = [0.0; TILE_WIDTH];
        self.states[rows][GREATEST] = [f32::NEG_INFINITY; TILE_WIDTH];
    }

    /// Copies a block's keys and values, once for all the tiles.
    fn stage(&mut self, kv: KvHead, block: Range<usize>) {
        self.has_scales = kv.read_scales(&block, self.scales);
        let gathered;
        let mut kv = kv;
        if self.problem.extents.gathers {
            gathered = kv.sequence.gather(self.problem, kv.head, &block, self.gathered);
            kv = KvHead { sequence: &gathered, head: kv.head };
        }
        let dtype = self.format.dtype();
        self.problem.stage_block(kv, Side::Keys, block.clone(), dtype, &mut self.keys);
        self.problem.stage_value_steps(kv, block.clone(), dtype, &mut self.values.steps);
        self.values.prepare(self.kernel, self.problem.extents.value_size, block.len());
    }

    /// One step of the online softmax. The tile's keys start `skip` rows into the staged block.
    fn absorb(&mut self, index: usize, tile: &Tile, skip: usize, has_sums: bool) {
        let problem = self.problem;
        let count = tile.keys.len();
        let columns = index * TILE_WIDTH..index * TILE_WIDTH + tile.query_rows.len();
        let queries = self.queries.right(columns, 0..self.format.padded(problem.extents.size));
        self.kernel.multiply(self.keys.left(skip), queries, &mut self.scores[..count], Start::Zero);

        let depth = self.format.depth();
        let mut factors = [1.0; TILE_WIDTH];
        dispatch!(problem.token, |simd| match depth {
            1 => self.softmax::<_, 1>(simd, index, tile, skip, &mut factors),
            _ => self.softmax::<_, 2>(simd, index, tile, skip, &mut factors),
        });
        problem.for_each_dropped(tile.kv, &tile.query_rows, &tile.keys, |query_row, key| {
            let line = &mut self.weights.panel_mut(query_row / LANES)[key / depth];
            clear(line, query_row % LANES * depth + key % depth, self.format.dtype().size());
        });

        let rows = self.state_rows(index);
        let weights = self.weights.right(0..tile.query_rows.len(), 0..count);
        self.kernel.multiply(
            self.values.left(skip),
            weights,
            &mut self.states[rows][SUMS..],
            if has_sums { Start::Scaled(&factors) } else { Start::Zero },
        );
    }

    /// Turns the tile's products into weights, `DEPTH` keys to a word, and finds the factors for its old sums.
    #[inline(always)]
    fn softmax<S: Simd, const DEPTH: usize>(
        &mut self,
        simd: S,
        index: usize,
        tile: &Tile,
        skip: usize,
        factors: &mut TileRow,
    ) {
        let keys = skip..skip + tile.keys.len();
        if self.has_scales {
            for (row, &scale) in self.scores.iter_mut().zip(&self.scales[Side::Keys as usize][keys.clone()]) {
                for vector in 0..tile.vectors() {
                    let score = lanes(simd, row, vector) * simd.splat(scale);
                    set_lanes(simd, row, vector, score);
                }
            }
        }
        for vector in 0..tile.vectors() {
            tile.adjust(simd, self.problem, vector, self.scores, self.mask);
        }
        // Whole rows at a time use every set of the cache, where the registers allow it.
        if const { S::REGISTERS >= 32 } && tile.vectors() == TILE_VECTORS {
            self.weigh::<S, DEPTH, TILE_VECTORS>(simd, index, keys, 0, factors);
        } else {
            for vector in 0..tile.vectors() {
                self.weigh::<S, DEPTH, 1>(simd, index, keys.clone(), vector, factors);
            }
        }
    }

    /// [`Prefill::softmax`] for these `keys` of the staged block, and `V` vectors of each row from `first` on.
    #[inline(always)]
    fn weigh<S: Simd, const DEPTH: usize, const V: usize>(
        &mut self,
        simd: S,
        index: usize,
        keys: Range<usize>,
        first: usize,
        factors: &mut TileRow,
    ) {
        let scoring = self.problem.scoring;
        let count = keys.len();
        let rows = self.state_rows(index);
        let state = &mut self.states[rows];

        let mut greatest = [simd.splat(f32::NEG_INFINITY); V];
        for row in &self.scores[..count] {
            for (vector, greatest) in (first..).zip(&mut greatest) {
                *greatest = lanes(simd, row, vector).max(*greatest);
            }
        }
        let mut origins = [simd.zero(); V];
        for (own, vector) in (first..first + V).enumerate() {
            let before = lanes(simd, &state[GREATEST], vector);
            let greatest = greatest[own].max(before);
            origins[own] = Scoring::origin(simd, greatest);
            set_lanes(simd, &mut state[GREATEST], vector, greatest);
            set_lanes(simd, factors, vector, scoring.weight(simd, before, origins[own]));
        }

        // An odd last key is paired with a hidden one.
        let pairs = count.div_ceil(2);
        self.scores[count..2 * pairs].fill([f32::NEG_INFINITY; TILE_WIDTH]);
        let steps = PREFILL_KEYS / DEPTH;
        let panels = &mut self.weights.lines_mut()[first * steps..][..V * steps];
        let scales = self.has_scales.then_some(&self.scales[Side::Values as usize][keys]);
        let mut totals = [simd.zero(); V];
        for (pair, [even, odd]) in
            self.scores.as_chunks::<2>().0.iter().take(pairs.min(PREFILL_KEYS / 2)).enumerate()
        {
            for (own, vector) in (first..first + V).enumerate() {
                let mut even = scoring.weight(simd, lanes(simd, even, vector), origins[own]);
                let mut odd = scoring.weight(simd, lanes(simd, odd, vector), origins[own]);
                totals[own] = totals[own] + (even + odd);
                if let Some(scales) = scales {
                    even = even * simd.splat(scales[2 * pair]);
                    odd = odd * simd.splat(scales.get(2 * pair + 1).copied().unwrap_or(0.0));
                }
                let lines = &mut panels[own * steps..][..steps];
                if DEPTH == 2 {
                    lines[pair] = S::Vector::zip_bf16(even, odd).to_array();
                } else {
                    (lines[2 * pair], lines[2 * pair + 1]) = (even.to_array(), odd.to_array());
                }
            }
        }
        for (vector, total) in (first..).zip(totals) {
            let total = lanes(simd, &state[TOTAL], vector).mul_add(lanes(simd, factors, vector), total);
            set_lanes(simd, &mut state[TOTAL], vector, total);
        }
    }

    /// Transposes a tile's sums back into a row for each query row, and emits them.
    fn end(
        &mut self,
        kv: KvHead,
        index: usize,
        query_rows: Range<usize>,
        emit: &mut dyn FnMut(KvHead, &Partials),
    ) {
        let problem = self.problem;
        let state = &self.states[self.state_rows(index)];
        let lines = self.results.len() / LANES;
        for (vector, query_rows) in blocks(query_rows, LANES).enumerate() {
            let [greatest, totals] = dispatch!(problem.token, |simd| {
                for (line, features) in state[SUMS..].chunks(LANES).enumerate() {
                    let mut square = [simd.zero(); LANES];
                    for (place, to) in square.iter_mut().enumerate() {
                        // Features past the last repeat it, which keeps the square in registers.
                        *to = lanes(simd, &features[place.min(features.len() - 1)], vector);
                    }
                    Vector::transpose(&mut square);
                    for (row, sums) in square.iter().enumerate() {
                        self.results[row * lines + line] = sums.to_array();
                    }
                }
                let greatest = lanes(simd, &state[GREATEST], vector) * simd.splat(problem.scoring.late);
                [greatest.to_array(), lanes(simd, &state[TOTAL], vector).to_array()]
            });
            let sums = self.results.as_flattened();
            emit(
                kv,
                &Partials {
                    query_rows,
                    greatest,
                    totals,
                    sums,
                    row_stride: lines * LANES,
                    tile_stride: TILE_WIDTH,
                },
            );
        }
    }
}
