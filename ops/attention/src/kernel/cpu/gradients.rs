//! The tiles of the backward pass. With a key in each row and a query row in each lane:
//!
//! ```text
//! p      = exp(keys . queries - lse)        grad_v[key, :]   += p[key, :] . grad
//! d      = p * (values . grad + shift)      grad_k[key, :]   += d[key, :] . queries
//!                                           grad_q[query, :] += d[:, query] . keys
//! ```
//!
//! With dropout, all three are summed times the share that is kept, and divided by it when they are stored.

use std::ops::Range;

use opwright_core::{Arena, DType, View, ViewMut, bf16, with_float};
use opwright_gemm::tile::{Format, Kernel, Left, PanelBuffer, Right, RowBuffer, Start, TransposedBuffer};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, Vector, dispatch};

use super::backward::of_query;
use super::blocks;
use super::cache::Side;
use super::mask::clear;
use super::problem::{KvHead, Problem};
use super::tile::{Tile, lanes, set_lanes};
use crate::host::spec::Upstream;
use crate::tiling::backward::{BackwardScratch, SideScratch};
use crate::tiling::scratch::{PREFILL_KEYS, TILE_VECTORS, TILE_WIDTH, TileRow};

/// What all the tasks of a call see.
pub(super) struct Shared<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) upstream: &'a Upstream<View<'a>>,
    pub(super) shifts: &'a [f32],
    pub(super) query_sums: ViewMut<'a>,
    /// The gradients of `q`, `k` and `v`.
    pub(super) outputs: &'a [ViewMut<'a>],
    /// `[sequences, heads, queries or 1, keys]` of f32, to which the gradients of the scores are added.
    pub(super) grad_scores: Option<&'a ViewMut<'a>>,
}

/// Which gradients a task writes. Those of the keys need every query row, and the reverse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    KeysAndValues,
    Queries,
    All,
}

/// See [`SideScratch`].
struct SideBuffers<'a> {
    size: usize,
    block: RowBuffer<'a>,
    by_query: PanelBuffer<'a>,
    by_feature: PanelBuffer<'a>,
    products: &'a mut [TileRow],
    sums: &'a mut [TileRow],
}

impl<'a> SideBuffers<'a> {
    fn take(scratch: &SideScratch, size: usize, slot: &mut Arena<'a>) -> Self {
        Self {
            size,
            block: scratch.block.take(slot),
            by_query: scratch.by_query.take(slot),
            by_feature: scratch.by_feature.take(slot),
            products: slot.take(scratch.products),
            sums: slot.take(scratch.sums),
        }
    }
}

pub(super) struct Gradients<'a> {
    shared: &'a Shared<'a>,
    kv: KvHead<'a>,
    format: Format,
    kernel: &'a Kernel,
    keys: SideBuffers<'a>,
    values: SideBuffers<'a>,
    staging: RowBuffer<'a>,
    key_panels: PanelBuffer<'a>,
    pub(super) mask: &'a mut [TileRow],
    paired: Option<TransposedBuffer<'a>>,
    /// The query rows that are loaded, with their negated log-sum-exp and their shifts.
    loaded: Range<usize>,
    minus_lse: TileRow,
    shifts: TileRow,
}

impl<'a> Gradients<'a> {
    pub(super) fn new<'s: 'a>(
        shared: &'a Shared,
        kv: KvHead<'a>,
        kernel: &'a Kernel,
        scratch: &BackwardScratch,
        slot: &mut Arena<'s>,
    ) -> Self {
        let extents = shared.problem.extents;
        Self {
            shared,
            kv,
            format: scratch.format,
            kernel,
            keys: SideBuffers::take(&scratch.keys, extents.size, slot),
            values: SideBuffers::take(&scratch.values, extents.value_size, slot),
            staging: scratch.staging.take(slot),
            key_panels: scratch.key_panels.take(slot),
            mask: slot.take(scratch.mask),
            paired: scratch.paired.map(|paired| paired.take(slot)),
            loaded: 0..0,
            minus_lse: [0.0; TILE_WIDTH],
            shifts: [0.0; TILE_WIDTH],
        }
    }

    /// Visits the tiles of these keys and query rows, and writes the gradients that are wanted.
    ///
    /// # Safety
    /// No other thread may write the same gradients.
    pub(super) unsafe fn run(&mut self, keys: Range<usize>, query_rows: Range<usize>, wanted: Wanted) {
        let problem = self.shared.problem;
        let kv = self.kv;
        let (of_keys, of_queries) = (wanted != Wanted::Queries, wanted != Wanted::KeysAndValues);
        if of_queries {
            // SAFETY: the caller has given these query rows to this thread.
            unsafe { self.clear_queries(&query_rows) };
        }
        for block in blocks(keys, PREFILL_KEYS) {
            let mut staged = false;
            if of_keys {
                self.clear_keys(block.len());
            }
            for query_rows in blocks(query_rows.clone(), TILE_WIDTH) {
                let Some(tile) = Tile::new(problem, &self.format, kv, query_rows, block.clone(), self.mask)
                else {
                    continue;
                };
                if !std::mem::replace(&mut staged, true) {
                    self.load_block(block.clone(), of_queries);
                }
                let skip = tile.keys.start - block.start;
                self.load_queries(&tile.query_rows, of_keys);
                self.differentiate(&tile, skip);
                if of_keys {
                    self.add_to_keys(&tile, skip);
                    // SAFETY: the caller has given these keys to this thread.
                    unsafe { self.add_to_scores(&tile) };
                }
                if of_queries {
                    // SAFETY: as above.
                    unsafe { self.add_to_queries(&tile, skip) };
                }
            }
            if of_keys {
                // SAFETY: the caller has given these keys to this thread.
                unsafe { self.store_keys(block) };
            }
        }
        if of_queries {
            // SAFETY: the caller has given these query rows to this thread.
            unsafe { self.store_queries(&query_rows) };
        }
    }

    /// # Safety
    /// The tile's keys must be this thread's.
    unsafe fn add_to_scores(&self, tile: &Tile) {
        let Shared { problem, grad_scores: Some(grad), .. } = self.shared else { return };
        let &[_, heads, rows, _] = grad.shape() else { unreachable!("it has four axes") };
        let sequence = self.kv.sequence;
        with_float!(self.format.dtype(), T => for (lane, query_row) in tile.query_rows.clone().enumerate() {
            let head = sequence.index * heads + self.kv.query_head(query_row);
            let row = head * rows + query_row / sequence.geometry.group % rows;
            // SAFETY: only the columns of the tile's keys are kept.
            let sums = unsafe { grad.claim_row::<f32>(row) }.slice(tile.keys.clone());
            for (key, d) in self.keys.products[..sums.len()].iter().enumerate() {
                sums.set(key, sums.get(key) + Span::from(&d[..]).cast::<T>().get(lane).widen() / problem.kept);
            }
        })
    }

    /// Starts the sums of a block of so many keys.
    pub(super) fn clear_keys(&mut self, count: usize) {
        for side in [&mut self.keys, &mut self.values] {
            side.sums.chunks_exact_mut(PREFILL_KEYS).for_each(|sums| sums[..count].fill([0.0; TILE_WIDTH]));
        }
    }

    /// # Safety
    /// The keys must be this thread's.
    pub(super) unsafe fn store_keys(&self, block: Range<usize>) {
        let Shared { problem, outputs, .. } = self.shared;
        let sides = [(&self.keys, &outputs[1], problem.scoring.scale), (&self.values, &outputs[2], 1.0)];
        for (side, out, factor) in sides {
            for (features, sums) in blocks(0..side.size, TILE_WIDTH).zip(side.sums.chunks_exact(PREFILL_KEYS))
            {
                let rows = block.clone().map(|key| self.kv.key_row(key));
                // SAFETY: the caller's promise.
                unsafe { store(problem, out, rows, features, sums, factor / problem.kept) };
            }
        }
    }

    /// # Safety
    /// The query rows must be this thread's.
    pub(super) unsafe fn clear_queries(&self, query_rows: &Range<usize>) {
        for features in blocks(0..self.keys.size, TILE_WIDTH) {
            // SAFETY: the caller's promise.
            unsafe { self.query_sums(&features, query_rows) }.fill([0.0; TILE_WIDTH]);
        }
    }

    /// # Safety
    /// The query rows must be this thread's.
    pub(super) unsafe fn store_queries(&self, query_rows: &Range<usize>) {
        let Shared { problem, outputs, .. } = self.shared;
        for features in blocks(0..self.keys.size, TILE_WIDTH) {
            let rows = query_rows.clone().map(|row| self.kv.row(row));
            // SAFETY: the caller's promise.
            unsafe {
                let sums = self.query_sums(&features, query_rows);
                store(problem, &outputs[0], rows, features, sums, problem.scoring.scale / problem.kept);
            }
        }
    }

    /// One tile's width of features of some query rows' gradients.
    ///
    /// # Safety
    /// The query rows must be this thread's, and no other slice of them may be in use.
    pub(super) unsafe fn query_sums(
        &self,
        features: &Range<usize>,
        query_rows: &Range<usize>,
    ) -> &'a mut [TileRow] {
        let first = self.kv.query_rows_before() + query_rows.start;
        // SAFETY: the span lies in the workspace, which is aligned, and the caller vouches for the rest.
        unsafe {
            let all = self.shared.query_sums.claim_row::<f32>(features.start / TILE_WIDTH);
            let span = all.slice(first * TILE_WIDTH..(first + query_rows.len()) * TILE_WIDTH);
            std::slice::from_raw_parts_mut(span.as_mut_ptr().cast(), query_rows.len())
        }
    }

    pub(super) fn load_block(&mut self, block: Range<usize>, of_queries: bool) {
        let problem = self.shared.problem;
        let dtype = self.format.dtype();
        problem.stage_block(self.kv, Side::Keys, block.clone(), dtype, &mut self.keys.block);
        problem.stage_block(self.kv, Side::Values, block.clone(), dtype, &mut self.values.block);
        if of_queries {
            self.key_panels.pack_rows_as_k(self.kernel, &self.keys.block, self.keys.size, block.len());
        }
    }

    fn load_queries(&mut self, query_rows: &Range<usize>, of_keys: bool) {
        if std::mem::replace(&mut self.loaded, query_rows.clone()) == *query_rows {
            return;
        }
        let kv = self.kv;
        self.load_rows(query_rows.clone().map(|row| kv.row(row)), |from| kv.rows(from, query_rows), of_keys);
    }

    /// Makes some `rows` of `q` the tile's. `bytes` finds them in it, or in a tensor like it.
    pub(super) fn load_rows<Bytes: Iterator<Item = Span<'a, u8>>>(
        &mut self,
        rows: impl ExactSizeIterator<Item = usize>,
        bytes: impl Fn(&'a View<'a>) -> Bytes,
        of_keys: bool,
    ) {
        let Shared { problem, upstream, shifts, .. } = self.shared;
        for (side, from) in [(&mut self.keys, &problem.spec.q), (&mut self.values, &upstream.grad)] {
            let dtypes = [from.dtype(), self.format.dtype()];
            problem.stage_rows(bytes(from), 0, dtypes, &mut self.staging, 0);
            let features = self.format.padded(side.size);
            side.by_query.pack_rows_as_columns(self.kernel, &self.staging, 0..rows.len(), features);
            if of_keys {
                side.by_feature.pack_rows_as_k(self.kernel, &self.staging, side.size, rows.len());
            }
        }
        // Lanes past the last query row, and queries that saw nothing, get probabilities of zero.
        self.minus_lse = [f32::NEG_INFINITY; TILE_WIDTH];
        self.shifts = [0.0; TILE_WIDTH];
        for (lane, row) in rows.enumerate() {
            let lse = of_query(&upstream.lse, row);
            if lse != f32::NEG_INFINITY {
                (self.minus_lse[lane], self.shifts[lane]) = (-lse, shifts[row] * problem.kept);
            }
        }
    }

    /// Leaves `d` in the products of the keys and `p` in those of the values, in the format's type. The tile's
    /// keys start `skip` rows into the staged block.
    pub(super) fn differentiate(&mut self, tile: &Tile, skip: usize) {
        let problem = self.shared.problem;
        for side in [&mut self.keys, &mut self.values] {
            let right = side.by_query.right(0..tile.query_rows.len(), 0..self.format.padded(side.size));
            self.kernel.multiply(
                side.block.left(skip),
                right,
                &mut side.products[..tile.keys.len()],
                Start::Zero,
            );
        }
        // A dropped probability adds nothing to `values . grad`, nor to the gradient of its value.
        let drop = |products: &mut [TileRow], size| {
            problem.for_each_dropped(tile.kv, &tile.query_rows, &tile.keys, |query_row, key| {
                clear(&mut products[key], query_row, size)
            });
        };
        drop(self.values.products, size_of::<f32>());
        dispatch!(problem.token, |simd| {
            let shifts = self.adjust(simd, tile);
            match self.format.dtype() {
                DType::Bf16 => self.weigh::<_, true>(simd, tile, &shifts),
                _ => self.weigh::<_, false>(simd, tile, &shifts),
            }
        });
        drop(self.values.products, self.format.dtype().size());
    }

    /// Caps and masks the scores. It returns the shifts that are still to be added to `values . grad`.
    #[inline(always)]
    fn adjust<S: Simd>(&mut self, simd: S, tile: &Tile) -> TileRow {
        let problem = self.shared.problem;
        let (scores, dots) = (&mut *self.keys.products, &mut *self.values.products);
        for vector in 0..tile.vectors() {
            if problem.scoring.is_capped() {
                for (scores, dots) in scores[..tile.keys.len()].iter().zip(&mut *dots) {
                    let shifted = lanes(simd, dots, vector) + lanes(simd, &self.shifts, vector);
                    let slope = problem.scoring.cap_slope(simd, lanes(simd, scores, vector));
                    set_lanes(simd, dots, vector, shifted * slope);
                }
            }
            tile.adjust(simd, problem, vector, scores, self.mask);
        }
        if problem.scoring.is_capped() { [0.0; TILE_WIDTH] } else { self.shifts }
    }

    #[inline(always)]
    fn weigh<S: Simd, const BF16: bool>(&mut self, simd: S, tile: &Tile, shifts: &TileRow) {
        let scoring = self.shared.problem.scoring;
        // An odd last key is paired with a hidden one.
        let count = tile.keys.len();
        let even = count.next_multiple_of(2);
        let (scores, dots) = (&mut self.keys.products[..even], &mut self.values.products[..even]);
        scores[count..].fill([f32::NEG_INFINITY; TILE_WIDTH]);
        dots[count..].fill([0.0; TILE_WIDTH]);
        let pairs = scores.as_chunks_mut::<2>().0.iter_mut().zip(dots.as_chunks_mut::<2>().0);
        for (pair, (scores, dots)) in pairs.enumerate() {
            let paired = match &mut self.paired {
                Some(paired) if BF16 => paired.steps.row_mut(pair),
                _ => &mut [],
            };
            for vector in 0..tile.vectors() {
                let mut both = [simd.zero(); 2];
                for ((d, scores), dots) in both.iter_mut().zip(&mut *scores).zip(&mut *dots) {
                    let minus_lse = lanes(simd, &self.minus_lse, vector);
                    let p = scoring.probability(simd, lanes(simd, scores, vector), minus_lse);
                    *d = p * (lanes(simd, dots, vector) + lanes(simd, shifts, vector));
                    for (row, value) in [(scores, *d), (dots, p)] {
                        if BF16 {
                            // It covers only floats that have been read already.
                            let row = SpanMut::from(&mut row[..]).cast::<bf16>();
                            row.store(simd, vector % TILE_VECTORS * LANES, value);
                        } else {
                            set_lanes(simd, row, vector, value);
                        }
                    }
                }
                if BF16 {
                    paired[vector % TILE_VECTORS] = S::Vector::zip_bf16(both[0], both[1]).to_array();
                }
            }
        }
    }

    fn add_to_keys(&mut self, tile: &Tile, skip: usize) {
        let kernel = self.kernel;
        self.with_key_products(tile, skip, |left, right, sums| {
            kernel.multiply(left, right, sums, Start::Resume)
        });
    }

    /// For each tile's width of features, calls `add` with the operands of the tile's part in the gradients of its keys or
    /// of its values, and with their sums.
    pub(super) fn with_key_products(
        &mut self,
        tile: &Tile,
        skip: usize,
        mut add: impl FnMut(Left, Right, &mut [TileRow]),
    ) {
        for side in [&mut self.keys, &mut self.values] {
            for (features, sums) in
                blocks(0..side.size, TILE_WIDTH).zip(side.sums.chunks_exact_mut(PREFILL_KEYS))
            {
                let right = side.by_feature.right(features, 0..tile.query_rows.len());
                add(Left::from_rows(side.products), right, &mut sums[skip..][..tile.keys.len()]);
            }
        }
    }

    /// # Safety
    /// The tile's query rows must be this thread's.
    unsafe fn add_to_queries(&mut self, tile: &Tile, skip: usize) {
        self.with_query_products(tile, skip, |this, features, left, right| {
            // SAFETY: the caller's promise.
            let sums = unsafe { this.query_sums(features, &tile.query_rows) };
            this.kernel.multiply(left, right, sums, Start::Resume);
        });
    }

    /// For each tile's width of features, calls `multiply` with the operands of the tile's part in its queries' gradients.
    pub(super) fn with_query_products(
        &mut self,
        tile: &Tile,
        skip: usize,
        mut multiply: impl FnMut(&Self, &Range<usize>, Left, Right),
    ) {
        if let Some(paired) = &mut self.paired {
            paired.prepare(self.kernel, tile.query_rows.len(), tile.keys.len());
        }
        let left = self.paired.as_ref().map_or(Left::from_steps(self.keys.products), |paired| paired.left(0));
        for features in blocks(0..self.keys.size, TILE_WIDTH) {
            let right = self.key_panels.right(features.clone(), skip..skip + tile.keys.len());
            multiply(self, &features, left, right);
        }
    }
}

/// Writes some features of some rows of a gradient.
///
/// # Safety
/// No other thread may touch these rows.
unsafe fn store(
    problem: &Problem,
    out: &ViewMut,
    rows: impl Iterator<Item = usize>,
    features: Range<usize>,
    sums: &[TileRow],
    factor: f32,
) {
    with_float!(out.dtype(), T => dispatch!(problem.token, |simd| for (row, sums) in rows.zip(sums) {
        // SAFETY: the caller's promise.
        let to = unsafe { out.claim_row::<T>(row) }.slice(features.clone());
        for at in (0..to.len()).step_by(LANES) {
            to.store(simd, at, Span::from(&sums[..]).load(simd, at) * simd.splat(factor));
        }
    }))
}
