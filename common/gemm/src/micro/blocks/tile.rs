//! The register tile: `R` rows by `P` panels, over some superblocks.

use std::marker::PhantomData;

use opwright_simd::{ByteProduct, IntSimd, Ints, Vector};

use super::rows::{QuantisedRow, takes_signed};
use super::{BLOCK_PANELS, MAX_ROWS, Scales, tile_size};
use crate::blocks::bits::{self, STEPS};
use crate::blocks::{BLOCK, BLOCKS, Levels, Offsets, Scaling, Scheme};
use crate::format::{LINE, PANEL};
use crate::micro::prefetch::BurstPrefetch;
use crate::micro::step::unrolled;

/// One call of a kernel.
pub(super) struct Tile {
    /// The first row's first superblock. The other rows follow it, and the next superblock is `left_stride` rows on.
    pub(super) left: *const QuantisedRow,
    pub(super) left_stride: usize,
    /// Each panel's first codes, and the bytes from one superblock's to the next.
    pub(super) codes: [*const u8; BLOCK_PANELS],
    pub(super) codes_stride: usize,
    pub(super) scales: [*const Scales; BLOCK_PANELS],
    pub(super) blocks: usize,
    pub(super) table: [u8; 16],
    pub(super) offsets: Offsets,
    pub(super) sums: *mut f32,
    /// The sums from a row to the next.
    pub(super) stride: usize,
    pub(super) resume: bool,
    pub(super) next: BurstPrefetch,
}

pub(super) type TileKernel = unsafe fn(&mut Tile);

/// How codes are read.
trait Codes {
    const BITS: usize;
    /// Whether they are levels with a sign once they are decoded, and not unsigned bytes.
    const SIGNED: bool;
    /// The steps whose products of pairs are added in 16 bits.
    const RUN: usize;

    /// # Safety
    /// `block` must be readable for `BITS` lines.
    unsafe fn decode<S: IntSimd>(simd: S, block: *const u8, step: usize, table: [u8; 16]) -> S::Ints;
}

/// A `RUN` of 1 stands for signed levels.
struct Packed<const BITS: usize, const TABLE: bool, const RUN: usize>;

impl<const BITS: usize, const TABLE: bool, const RUN: usize> Codes for Packed<BITS, TABLE, RUN> {
    const BITS: usize = BITS;
    const SIGNED: bool = RUN == 1;
    const RUN: usize = RUN;

    #[inline(always)]
    unsafe fn decode<S: IntSimd>(simd: S, block: *const u8, step: usize, table: [u8; 16]) -> S::Ints {
        let codes = bits::decode::<S, BITS>(
            simd,
            step,
            #[inline(always)]
            // SAFETY: the caller vouches for every line.
            |line| simd.as_ints(unsafe { simd.load::<f32>(block.add(line * LINE).cast()) }),
        );
        match (TABLE, Self::SIGNED) {
            (true, true) => {
                codes.look_up((u128::from_ne_bytes(table) ^ u128::from_ne_bytes([0x80; 16])).to_ne_bytes())
            }
            (true, false) => codes.look_up(table),
            (false, true) => codes ^ simd.splat_int(0x8080_8080u32 as i32),
            (false, false) => codes,
        }
    }
}

/// The kernels for `scheme`, by rows less one. Schemes that differ in nothing that matters on `S` share theirs.
pub(super) const fn table<S: IntSimd>(scheme: &Scheme, expanded: bool) -> [TileKernel; MAX_ROWS] {
    const fn by_run<S: IntSimd, const BITS: usize, const TABLE: bool>(
        scheme: &Scheme,
    ) -> [TileKernel; MAX_ROWS] {
        if takes_signed::<S>(scheme) {
            by_scaling::<S, Packed<BITS, TABLE, 1>>(scheme)
        } else if matches!(S::PRODUCT, ByteProduct::Pairs) && scheme.steps_in_16_bits() < scheme.group / 4 {
            assert!(scheme.steps_in_16_bits() == STEPS / 2, "levels from zero up have at most 5 bits");
            by_scaling::<S, Packed<BITS, TABLE, { STEPS / 2 }>>(scheme)
        } else {
            by_scaling::<S, Packed<BITS, TABLE, STEPS>>(scheme)
        }
    }

    const fn by_scaling<S: IntSimd, C: Codes>(scheme: &Scheme) -> [TileKernel; MAX_ROWS] {
        match (scheme.group, scheme.scaling) {
            (BLOCK, Scaling::Floats) => by_rows::<S, C, 1, false>(),
            (BLOCK, Scaling::TwoLevel) => by_rows::<S, C, 1, true>(),
            (_, Scaling::Floats) => by_rows::<S, C, 2, false>(),
            (_, Scaling::TwoLevel) => by_rows::<S, C, 2, true>(),
        }
    }

    const fn by_rows<S: IntSimd, C: Codes, const GROUPS: usize, const TWO_LEVEL: bool>()
    -> [TileKernel; MAX_ROWS] {
        macro_rules! heights {
            ($panels:literal: $($rows:literal)+) => { [$(kernel::<S, C, GROUPS, TWO_LEVEL, $rows, $panels>),+] };
        }
        // Tiles that are too tall are never asked for.
        match tile_size(S::REGISTERS) {
            (6, 2) => heights!(2: 1 2 3 4 5 6),
            (4, 1) => heights!(1: 1 2 3 4 4 4),
            (1, 1) => heights!(1: 1 1 1 1 1 1),
            _ => panic!("no tile has this size"),
        }
    }

    match (scheme.levels, scheme.bits) {
        _ if expanded => by_run::<S, 8, false>(scheme),
        (Levels::Table(_), _) => by_run::<S, 4, true>(scheme),
        (_, 2) => by_run::<S, 2, false>(scheme),
        (_, 3) => by_run::<S, 3, false>(scheme),
        (_, 4) => by_run::<S, 4, false>(scheme),
        (_, 5) => by_run::<S, 5, false>(scheme),
        (_, 6) => by_run::<S, 6, false>(scheme),
        _ => by_run::<S, 8, false>(scheme),
    }
}

/// `GROUPS` is the number in a block.
///
/// # Safety
/// The processor must have `S`, and `tile` must describe `R` rows and `P` panels of valid memory.
unsafe fn kernel<
    S: IntSimd,
    C: Codes,
    const GROUPS: usize,
    const TWO_LEVEL: bool,
    const R: usize,
    const P: usize,
>(
    tile: &mut Tile,
) {
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            || {
                let at = Cursor::<S, C, GROUPS, R, P> {
                    simd,
                    left: tile.left,
                    codes: std::array::from_fn(|panel| tile.codes[panel]),
                    scales: std::array::from_fn(|panel| tile.scales[panel]),
                    table: tile.table,
                    kind: PhantomData,
                };
                if const { TWO_LEVEL } { at.two_level(tile) } else { at.float_scales(tile) }
            },
        );
    }
}

/// Evaluates a statement for each row and panel of a tile.
macro_rules! each_sum {
    (|$row:ident, $panel:ident| $body:expr) => {
        for $row in 0..R {
            for $panel in 0..P {
                $body;
            }
        }
    };
}

/// Where the operands of one superblock are. Its methods are safe if that is valid memory, as [`kernel`] requires.
struct Cursor<S, C, const GROUPS: usize, const R: usize, const P: usize> {
    simd: S,
    left: *const QuantisedRow,
    codes: [*const u8; P],
    scales: [*const Scales; P],
    table: [u8; 16],
    kind: PhantomData<C>,
}

impl<S: IntSimd, C: Codes, const GROUPS: usize, const R: usize, const P: usize> Cursor<S, C, GROUPS, R, P> {
    const IN_PAIRS: bool = matches!(S::PRODUCT, ByteProduct::Pairs);
    /// The steps that are summed before they are scaled or widened.
    const RUN: usize = if Self::IN_PAIRS && C::RUN < STEPS / GROUPS { C::RUN } else { STEPS / GROUPS };

    #[inline(always)]
    unsafe fn row(&self, row: usize) -> &QuantisedRow {
        // SAFETY: the tile has this row.
        unsafe { &*self.left.add(row) }
    }

    #[inline(always)]
    unsafe fn scales(&self, panel: usize) -> &Scales {
        // SAFETY: the tile has this panel.
        unsafe { &*self.scales[panel] }
    }

    #[inline(always)]
    fn advance(&mut self, tile: &Tile) {
        self.left = self.left.wrapping_add(tile.left_stride);
        for panel in 0..P {
            self.codes[panel] = self.codes[panel].wrapping_add(tile.codes_stride);
            self.scales[panel] = self.scales[panel].wrapping_add(1);
        }
    }

    /// Adds the dot products of one group to `totals`, each times its integer scale if it is `SCALED`. `part` says
    /// which of the block's groups it is, and should be a constant.
    #[inline(always)]
    unsafe fn add_group<const SCALED: bool>(
        &self,
        block: usize,
        part: usize,
        totals: &mut [[S::Ints; P]; R],
    ) {
        let simd = self.simd;
        let group = block * GROUPS + part;
        // SAFETY: the tile has this block of every row and panel.
        unsafe {
            unrolled!(STEPS / GROUPS / Self::RUN, |run| {
                let mut dots = [[simd.splat_int(0); P]; R];
                // Levels that take more than one run have no bias.
                if const { !C::SIGNED && Self::RUN == STEPS / GROUPS } {
                    each_sum!(|row, panel| dots[row][panel] = simd.splat_int(self.row(row).starts[group]));
                }
                let first = part * STEPS / GROUPS + run * Self::RUN;
                unrolled!(Self::RUN, |step| self.add_step(block, first + step, &mut dots));
                each_sum!(|row, panel| {
                    let (total, dot) = (totals[row][panel], dots[row][panel]);
                    let scale = simd.as_ints(simd.vector(self.scales(panel).groups[group]));
                    totals[row][panel] = if const { Self::IN_PAIRS } {
                        simd.dot_i16(total, dot, if SCALED { scale } else { simd.splat_int(0x0001_0001) })
                    } else {
                        total + if SCALED { dot * scale } else { dot }
                    }
                });
            });
        }
    }

    #[inline(always)]
    unsafe fn add_step(&self, block: usize, step: usize, dots: &mut [[S::Ints; P]; R]) {
        let simd = self.simd;
        let mut codes = [simd.splat_int(0); P];
        for panel in 0..P {
            // SAFETY: the tile has this block of every panel.
            codes[panel] =
                unsafe { C::decode(simd, self.codes[panel].add(block * C::BITS * LINE), step, self.table) };
        }
        each_sum!(|row, panel| {
            // SAFETY: the tile has this row.
            let words = &unsafe { self.row(row) }.codes.as_chunks().0[block * STEPS / 4 + step / 4];
            let left = simd.splat_int(words[step % 4]);
            let (dot, codes) = (dots[row][panel], codes[panel]);
            dots[row][panel] = if const { !Self::IN_PAIRS } {
                simd.dot_word(dot, codes, words, step % 4)
            } else if const { C::SIGNED } {
                codes.pair_products::<true>(left)
            } else {
                dot.add_i16(codes.pair_products::<false>(left))
            }
        });
    }

    /// For [`Scaling::Floats`].
    #[inline(always)]
    unsafe fn float_scales(mut self, tile: &mut Tile) {
        let simd = self.simd;
        let Tile { blocks: mut remaining, mut next, sums: homes, stride, .. } = *tile;
        let home = |row: usize, panel: usize| homes.wrapping_add(row * stride + panel * PANEL);
        let mut sums = [[simd.zero(); P]; R];
        // SAFETY: the tile has these sums, and these blocks of every row and panel.
        unsafe {
            if tile.resume {
                each_sum!(|row, panel| sums[row][panel] = simd.load(home(row, panel)));
            }
            while remaining > 0 {
                let blocks = remaining.min(BLOCKS);
                for block in 0..blocks {
                    next.fetch::<BLOCK_PANELS>();
                    unrolled!(GROUPS, |part| {
                        let mut dots = [[simd.splat_int(0); P]; R];
                        self.add_group::<false>(block, part, &mut dots);
                        each_sum!(|row, panel| {
                            let scale = simd.vector(self.scales(panel).groups[block * GROUPS + part]);
                            let scaled = simd.to_floats(dots[row][panel]) * scale;
                            sums[row][panel] =
                                scaled.mul_add(simd.splat(self.row(row).scales[block]), sums[row][panel]);
                        });
                    });
                }
                if GROUPS == 1 && tile.offsets != Offsets::None {
                    for block in 0..blocks {
                        for panel in 0..P {
                            let minimum = self.scales(panel).minimum(simd, tile.offsets, block);
                            for row in 0..R {
                                let row_sum = simd.as_floats(simd.splat_int(self.row(row).sums[block]));
                                sums[row][panel] = minimum.mul_add(row_sum, sums[row][panel]);
                            }
                        }
                    }
                }
                remaining -= blocks;
                self.advance(tile);
            }
            each_sum!(|row, panel| simd.store(home(row, panel), sums[row][panel]));
        }
        tile.next = next;
    }

    /// For [`Scaling::TwoLevel`], whose superblocks are whole.
    #[inline(always)]
    unsafe fn two_level(mut self, tile: &mut Tile) {
        let simd = self.simd;
        let Tile { mut next, sums: homes, stride, .. } = *tile;
        let home = |row: usize, panel: usize| homes.wrapping_add(row * stride + panel * PANEL);
        // SAFETY: the tile has these sums, and these superblocks of every row and panel.
        unsafe {
            if !tile.resume {
                each_sum!(|row, panel| simd.store(home(row, panel), simd.zero()));
            }
            for _ in 0..tile.blocks / BLOCKS {
                let mut totals = [[simd.splat_int(0); P]; R];
                for block in 0..BLOCKS {
                    next.fetch::<BLOCK_PANELS>();
                    unrolled!(GROUPS, |part| self.add_group::<true>(block, part, &mut totals));
                }
                let mut scaled = [[simd.zero(); P]; R];
                each_sum!(|row, panel| {
                    scaled[row][panel] =
                        simd.to_floats(totals[row][panel]) * simd.vector(self.scales(panel).super_scale);
                });
                if tile.offsets != Offsets::None {
                    let mut minima = [[simd.splat_int(0); P]; R];
                    for pair in 0..BLOCKS * GROUPS / 2 {
                        each_sum!(|row, panel| {
                            let both = simd.as_ints(simd.vector(self.scales(panel).offsets[pair]));
                            let row_sums = simd.splat_int(self.row(row).sums[pair]);
                            minima[row][panel] = simd.dot_i16(minima[row][panel], both, row_sums);
                        });
                    }
                    each_sum!(|row, panel| {
                        let factor = simd.vector(self.scales(panel).super_minimum);
                        scaled[row][panel] =
                            simd.to_floats(minima[row][panel]).mul_add(factor, scaled[row][panel]);
                    });
                }
                each_sum!(|row, panel| {
                    let (home, row_scale) = (home(row, panel), simd.splat(self.row(row).scales[0]));
                    simd.store(home, scaled[row][panel].mul_add(row_scale, simd.load(home)));
                });
                self.advance(tile);
            }
        }
        tile.next = next;
    }
}

impl Scales {
    /// What a block adds to each scaled level, for [`Scaling::Floats`].
    #[inline(always)]
    pub(super) fn minimum<S: IntSimd>(&self, simd: S, offsets: Offsets, block: usize) -> S::Vector {
        let offset = simd.vector(self.offsets[block]);
        match offsets {
            Offsets::ZeroPoint => simd.zero() - offset * simd.vector(self.groups[block]),
            _ => offset,
        }
    }
}
