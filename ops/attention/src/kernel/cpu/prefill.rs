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
use opwright_gemm::tile::{Format, Kernel, PanelBuffer, RowBuffer, Start, TransposedBuffer};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch};

use super::blocks;
use super::cache::Side;
use super::finish::Partial;
use super::mask::clear;
use super::problem::{KvHead, Problem};
use super::scoring::Scoring;
use super::tile::{Tile, aligned, lanes, set_lanes};
use crate::tiling::scratch::{PREFILL_KEYS, PrefillScratch, TILE_VECTORS, TILE_WIDTH, TileRow};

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
    results: RowBuffer<'a>,
    gathered: SpanMut<'a, u8>,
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
            results: scratch.results.take(slot),
            gathered: slot.take(scratch.gathered).into(),
        }
    }

    /// Emits each query row's softmax over `keys`.
    pub(super) fn attend(
        &mut self,
        kv: KvHead,
        query_rows: Range<usize>,
        keys: Range<usize>,
        emit: &mut dyn FnMut(KvHead, usize, Partial),
    ) {
        let tiles = || blocks(query_rows.clone(), TILE_WIDTH).enumerate();
        for (index, query_rows) in tiles() {
            self.begin(kv, index, query_rows);
        }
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
                self.absorb(index, &tile, tile.keys.start - block.start);
            }
        }
        for (index, query_rows) in tiles() {
            self.end(kv, index, query_rows, emit);
        }
    }

    fn state_rows(&self, index: usize) -> Range<usize> {
        let rows = SUMS + self.problem.extents.value_size;
        index * rows..(index + 1) * rows
    }

    /// Packs a tile's queries, by way of the buffer for keys, and clears its state.
    fn begin(&mut self, kv: KvHead, index: usize, query_rows: Range<usize>) {
        let problem = self.problem;
        let columns = index * TILE_WIDTH..index * TILE_WIDTH + query_rows.len();
        problem.stage_rows(
            &problem.spec.q,
            query_rows.map(|row| kv.row(row)),
            self.format.dtype(),
            &mut self.keys,
        );
        self.queries.pack_rows_as_columns(
            self.kernel,
            &self.keys,
            columns,
            self.format.padded(problem.extents.size),
        );
        let rows = self.state_rows(index);
        self.states[rows.clone()].fill([0.0; TILE_WIDTH]);
        self.states[rows][GREATEST] = [f32::NEG_INFINITY; TILE_WIDTH];
    }

    /// Copies a block's keys and values, once for all the tiles.
    fn stage(&mut self, kv: KvHead, block: Range<usize>) {
        let gathered;
        let mut kv = kv;
        if self.problem.extents.gathers {
            gathered = kv.sequence.gather(kv.head, &block, self.gathered);
            kv = KvHead { sequence: &gathered, head: kv.head };
        }
        let dtype = self.format.dtype();
        self.problem.stage_block(kv, Side::Keys, block.clone(), dtype, &mut self.keys);
        self.problem.stage_value_steps(kv, block.clone(), dtype, &mut self.values.steps);
        self.values.prepare(self.kernel, self.problem.extents.value_size, block.len());
    }

    /// One step of the online softmax. The tile's keys start `skip` rows into the staged block.
    fn absorb(&mut self, index: usize, tile: &Tile, skip: usize) {
        let problem = self.problem;
        let count = tile.keys.len();
        let columns = index * TILE_WIDTH..index * TILE_WIDTH + tile.query_rows.len();
        let queries = self.queries.right(columns, 0..self.format.padded(problem.extents.size));
        self.kernel.multiply(self.keys.left(skip), queries, &mut self.scores[..count], Start::Zero);

        let depth = self.format.depth();
        let mut factors = [1.0; TILE_WIDTH];
        dispatch!(problem.token, |simd| match depth {
            1 => self.softmax::<_, 1>(simd, index, tile, &mut factors),
            _ => self.softmax::<_, 2>(simd, index, tile, &mut factors),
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
            Start::Scaled(&factors),
        );
    }

    /// Turns the tile's products into weights, `DEPTH` keys to a word, and finds the factors for its old sums.
    #[inline(always)]
    fn softmax<S: Simd, const DEPTH: usize>(
        &mut self,
        simd: S,
        index: usize,
        tile: &Tile,
        factors: &mut TileRow,
    ) {
        for vector in 0..tile.vectors() {
            tile.adjust(simd, self.problem, vector, self.scores, self.mask);
        }
        // Whole rows at a time use every set of the cache, where the registers allow it.
        if const { S::REGISTERS >= 32 } && tile.vectors() == TILE_VECTORS {
            self.weigh::<S, DEPTH, TILE_VECTORS>(simd, index, tile.keys.len(), 0, factors);
        } else {
            for vector in 0..tile.vectors() {
                self.weigh::<S, DEPTH, 1>(simd, index, tile.keys.len(), vector, factors);
            }
        }
    }

    /// [`Prefill::softmax`] for `V` vectors of each row, from `first` on.
    #[inline(always)]
    fn weigh<S: Simd, const DEPTH: usize, const V: usize>(
        &mut self,
        simd: S,
        index: usize,
        count: usize,
        first: usize,
        factors: &mut TileRow,
    ) {
        let scoring = self.problem.scoring;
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
        let mut totals = [simd.zero(); V];
        for (pair, [even, odd]) in
            self.scores.as_chunks::<2>().0.iter().take(pairs.min(PREFILL_KEYS / 2)).enumerate()
        {
            for (own, vector) in (first..first + V).enumerate() {
                let even = scoring.weight(simd, lanes(simd, even, vector), origins[own]);
                let odd = scoring.weight(simd, lanes(simd, odd, vector), origins[own]);
                totals[own] = totals[own] + (even + odd);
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
        emit: &mut dyn FnMut(KvHead, usize, Partial),
    ) {
        let problem = self.problem;
        let state = &self.states[self.state_rows(index)];
        for (vector, query_rows) in blocks(query_rows, LANES).enumerate() {
            dispatch!(
                problem.token,
                |simd| for (line, features) in state[SUMS..].chunks(LANES).enumerate() {
                    let mut square = [simd.zero(); LANES];
                    for (to, feature) in square.iter_mut().zip(features) {
                        *to = lanes(simd, feature, vector);
                    }
                    Vector::transpose(&mut square);
                    for (row, sums) in self.results.rows_mut().zip(&square) {
                        SpanMut::from(row).store(simd, line * LANES, *sums);
                    }
                }
            );
            for ((query_row, lane), sums) in query_rows.zip(vector * LANES..).zip(self.results.rows_mut()) {
                let partial = Partial {
                    greatest: state[GREATEST][lane] * problem.scoring.late,
                    total: state[TOTAL][lane],
                    sums: &sums[..problem.extents.value_size],
                };
                emit(kv, query_row, partial);
            }
        }
    }
}
