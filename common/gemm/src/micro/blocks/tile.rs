//! The register tile: `R` rows by `P` panels, over some superblocks.

use std::marker::PhantomData;
use std::ops::RangeInclusive;

use opwright_simd::{ByteProduct, IntSimd, Ints, Vector};

use super::lookahead::Lookahead;
use super::rows::{QuantisedRow, takes_signed};
use super::{MAX_ROWS, Scales, TILE_PANELS, tile_panels, tile_rows};
use crate::blocks::bits::{self, STEPS};
use crate::blocks::{BLOCK, BLOCKS, Levels, Offsets, Scaling, Scheme};
use crate::format::{LINE, PANEL};
use crate::micro::step::unrolled;

/// What a kernel multiplies: one superblock.
pub(super) struct Tile {
    pub(super) codes: [*const u8; TILE_PANELS],
    pub(super) scales: [*const Scales; TILE_PANELS],
    pub(super) blocks: usize,
    pub(super) table: [u8; 16],
    pub(super) offsets: Offsets,
    /// The sums from a row to the next.
    pub(super) stride: usize,
    pub(super) next: Lookahead,
}

/// Adds the products of some rows to their sums, for so many tiles of them.
pub(super) type TileKernel = unsafe fn(&mut Tile, *const QuantisedRow, *mut f32, usize);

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
/// Only those of these `heights` are compiled.
pub(super) const fn table<S: IntSimd>(
    scheme: &Scheme,
    expanded: bool,
    heights: RangeInclusive<usize>,
) -> [TileKernel; MAX_ROWS] {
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
        macro_rules! tiles {
            ($($rows:literal x $panels:literal),+) => {{
                $(assert!(tile_panels(S::REGISTERS, $rows) == $panels);)+
                [$(kernel::<S, C, GROUPS, TWO_LEVEL, $rows, $panels>),+]
            }};
        }
        // Tiles that are too tall are never asked for.
        match tile_rows(S::REGISTERS) {
            6 => tiles!(1 x 1, 2 x 1, 3 x 2, 4 x 2, 5 x 2, 6 x 2),
            4 => tiles!(1 x 1, 2 x 1, 3 x 1, 4 x 1, 4 x 1, 4 x 1),
            _ => tiles!(1 x 1, 1 x 1, 1 x 1, 1 x 1, 1 x 1, 1 x 1),
        }
    }

    let mut kernels = match (scheme.levels, scheme.bits) {
        _ if expanded => by_run::<S, 8, false>(scheme),
        (Levels::Table(_), _) => by_run::<S, 4, true>(scheme),
        (_, 2) => by_run::<S, 2, false>(scheme),
        (_, 3) => by_run::<S, 3, false>(scheme),
        (_, 4) => by_run::<S, 4, false>(scheme),
        (_, 5) => by_run::<S, 5, false>(scheme),
        (_, 6) => by_run::<S, 6, false>(scheme),
        _ => by_run::<S, 8, false>(scheme),
    };
    let mut rows = 1;
    while rows <= MAX_ROWS {
        if rows < *heights.start() || rows > *heights.end() {
            kernels[rows - 1] = |_, _, _, _| unreachable!("no tile has this height");
        }
        rows += 1;
    }
    kernels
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
    left: *const QuantisedRow,
    sums: *mut f32,
    count: usize,
) {
    // SAFETY: both are the caller's promise.
    unsafe {
        let simd = S::assume();
        simd.vectorize(
            #[inline(always)]
            move || {
                let mut at = Cursor::<S, C, GROUPS, R, P> {
                    simd,
                    left,
                    codes: std::array::from_fn(|panel| tile.codes[panel]),
                    scales: std::array::from_fn(|panel| tile.scales[panel]),
                    table: tile.table,
                    sums,
                    stride: tile.stride,
                    kind: PhantomData,
                };
                for _ in 0..count {
                    if const { TWO_LEVEL } {
                        at.two_level(tile.offsets, &tile.next);
                    } else {
                        at.float_scales(tile.blocks, tile.offsets, &tile.next);
                    }
                    (at.left, at.sums) = (at.left.wrapping_add(R), at.sums.wrapping_add(R * at.stride));
                    tile.next.advance();
                }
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
    sums: *mut f32,
    stride: usize,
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
    fn home(&self, row: usize, panel: usize) -> *mut f32 {
        self.sums.wrapping_add(row * self.stride + panel * PANEL)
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
        let first_step = part * STEPS / GROUPS;
        // SAFETY: the tile has this block of every row and panel.
        unsafe {
            let mut factors = [simd.splat_int(0x0001_0001); P];
            if SCALED {
                for (panel, factor) in factors.iter_mut().enumerate() {
                    *factor = simd.as_ints(simd.vector(self.scales(panel).groups[group]));
                }
            }
            if const { Self::IN_PAIRS && C::SIGNED } {
                return unrolled!(STEPS / GROUPS, |step| self.add_step(
                    block,
                    first_step + step,
                    factors,
                    totals
                ));
            }
            unrolled!(STEPS / GROUPS / Self::RUN, |run| {
                let mut dots = [[simd.splat_int(0); P]; R];
                // Levels that take more than one run have no bias.
                if const { !C::SIGNED && Self::RUN == STEPS / GROUPS } {
                    each_sum!(|row, panel| dots[row][panel] = simd.splat_int(self.row(row).starts[group]));
                }
                unrolled!(Self::RUN, |step| self.add_step(
                    block,
                    first_step + run * Self::RUN + step,
                    factors,
                    &mut dots
                ));
                each_sum!(|row, panel| {
                    let (total, dot) = (totals[row][panel], dots[row][panel]);
                    totals[row][panel] = if const { Self::IN_PAIRS } {
                        simd.dot_i16(total, dot, factors[panel])
                    } else {
                        total + if SCALED { dot * factors[panel] } else { dot }
                    }
                });
            });
        }
    }

    /// Adds one step's products to `dots`. Pairs of signed levels fill 16 bits, so they are widened at once, and
    /// multiplied by `factors` on the way.
    #[inline(always)]
    unsafe fn add_step(
        &self,
        block: usize,
        step: usize,
        factors: [S::Ints; P],
        dots: &mut [[S::Ints; P]; R],
    ) {
        let simd = self.simd;
        let mut codes = [simd.splat_int(0); P];
        for (codes, start) in codes.iter_mut().zip(self.codes) {
            // SAFETY: the tile has this block of every panel.
            *codes = unsafe { C::decode(simd, start.add(block * C::BITS * LINE), step, self.table) };
        }
        each_sum!(|row, panel| {
            // SAFETY: the tile has this row.
            let words = &unsafe { self.row(row) }.codes.as_chunks().0[block * STEPS / 4 + step / 4];
            let left = simd.splat_int(words[step % 4]);
            let (dot, codes) = (dots[row][panel], codes[panel]);
            dots[row][panel] = if const { !Self::IN_PAIRS } {
                simd.dot_word(dot, codes, words, step % 4)
            } else if const { C::SIGNED } {
                // The first operand's magnitudes are taken, and one row has half as many as a panel. Only a table's
                // levels can be the second, since none of them is -128.
                let (first, second) =
                    if const { R == 1 && C::BITS < 8 } { (left, codes) } else { (codes, left) };
                simd.dot_i16(dot, first.pair_products::<true>(second), factors[panel])
            } else {
                dot.add_i16(codes.pair_products::<false>(left))
            }
        });
    }

    /// Adds one group's dot products to `sums`, times its float scales and the rows'.
    #[inline(always)]
    unsafe fn add_scaled(
        &self,
        block: usize,
        part: usize,
        dots: &[[S::Ints; P]; R],
        sums: &mut [[S::Vector; P]; R],
    ) {
        let simd = self.simd;
        each_sum!(|row, panel| {
            // SAFETY: the tile has this row and this panel.
            let (scales, row_scales) = unsafe { (self.scales(panel), &self.row(row).scales) };
            let scaled = simd.to_floats(dots[row][panel]) * simd.vector(scales.groups[block * GROUPS + part]);
            sums[row][panel] = scaled.mul_add(simd.splat(row_scales[block]), sums[row][panel]);
        });
    }

    /// For [`Scaling::Floats`].
    #[inline(always)]
    unsafe fn float_scales(&self, blocks: usize, offsets: Offsets, next: &Lookahead) {
        let simd = self.simd;
        // The remainder spares every index its check. With `min`, the compiler would write out eight turns of each loop.
        let blocks = (0..blocks).map(|block| block % BLOCKS);
        let mut sums = [[simd.zero(); P]; R];
        // SAFETY: the tile has these sums, and these blocks of every row and panel.
        unsafe {
            each_sum!(|row, panel| sums[row][panel] = simd.load(self.home(row, panel)));
            // One row has too few sums to hide the latency of scaling them. That waits until the next block is summed.
            let mut late = [[simd.splat_int(0); P]; R];
            for block in blocks.clone() {
                next.fetch::<R, P>(block, C::BITS);
                unrolled!(GROUPS, |part| {
                    let mut dots = [[simd.splat_int(0); P]; R];
                    self.add_group::<false>(block, part, &mut dots);
                    if const { R > 1 || GROUPS > 1 } {
                        self.add_scaled(block, part, &dots, &mut sums);
                    } else if let Some(before) = block.checked_sub(1) {
                        self.add_scaled(before, part, &late, &mut sums);
                    }
                    late = dots;
                });
            }
            if const { R == 1 && GROUPS == 1 }
                && let Some(last) = blocks.clone().next_back()
            {
                self.add_scaled(last, 0, &late, &mut sums);
            }
            if const { GROUPS == 1 } && offsets != Offsets::None {
                for block in blocks {
                    each_sum!(|row, panel| {
                        let minimum = self.scales(panel).minimum(simd, offsets, block);
                        let row_sum = simd.as_floats(simd.splat_int(self.row(row).sums[block]));
                        sums[row][panel] = minimum.mul_add(row_sum, sums[row][panel]);
                    });
                }
            }
            each_sum!(|row, panel| simd.store(self.home(row, panel), sums[row][panel]));
        }
    }

    /// For [`Scaling::TwoLevel`], whose superblocks are whole.
    #[inline(always)]
    unsafe fn two_level(&self, offsets: Offsets, next: &Lookahead) {
        let simd = self.simd;
        let mut totals = [[simd.splat_int(0); P]; R];
        let mut scaled = [[simd.zero(); P]; R];
        // SAFETY: the tile has these sums, and this superblock of every row and panel.
        unsafe {
            for block in 0..BLOCKS {
                next.fetch::<R, P>(block, C::BITS);
                unrolled!(GROUPS, |part| self.add_group::<true>(block, part, &mut totals));
            }
            each_sum!(|row, panel| {
                scaled[row][panel] =
                    simd.to_floats(totals[row][panel]) * simd.vector(self.scales(panel).super_scale);
            });
            if offsets != Offsets::None {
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
                let home = self.home(row, panel);
                simd.store(
                    home,
                    scaled[row][panel].mul_add(simd.splat(self.row(row).scales[0]), simd.load(home)),
                );
            });
        }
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
