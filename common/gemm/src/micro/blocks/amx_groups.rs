//! AMX for [`Scaling::Floats`](crate::blocks::Scaling::Floats): a tile product for each group, which is stored and
//! then rescaled in vector registers.
//!
//! Tile registers are not renamed, so four tiles of sums take turns, in *rounds* of four groups. A product is stored
//! two turns after it was started, and read two turns later still. So the tiles work one round ahead of the vectors,
//! from one panel or tile of rows on into the next.

use opwright_simd::amx::{Amx, TILE_ROWS, TileProduct};
use opwright_simd::{IntSimd, Vector};

use super::matrix::{BURSTS, PanelSums, Prefetches, SumTile, SuperblockProduct};
use super::rows::QuantisedRow;
use super::{Line, Scales};
use crate::blocks::{BLOCK, SUPERBLOCK};
use crate::format::{LINE, PANEL};
use crate::micro::step::unrolled;

/// In a round. Tiles 0 to 3 hold their sums.
const TURNS: usize = 4;
// The tiles of the operands, for even turns and for odd ones.
const A0: usize = 4;
const A1: usize = 5;
const B0: usize = 6;
const B1: usize = 7;

/// The compiler would keep a loop, and with it the sums in memory. Fewer registers, which only the model runs beside,
/// cannot hold them anyway.
macro_rules! each_row {
    (|$row:ident| $body:expr) => {
        if const { S::REGISTERS > TILE_ROWS } {
            unrolled!(TILE_ROWS, |$row| $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
        } else {
            for $row in 0..TILE_ROWS {
                $body
            }
        }
    };
}

/// Where the first group of a round is, in a tile of rows and in a panel's levels.
#[derive(Clone, Copy)]
struct Round {
    left: *const u8,
    right: *const u8,
}

/// Sixteen rows by one panel.
struct GroupTile {
    left: *const QuantisedRow,
    scales: *const Scales,
    rounds: usize,
    /// Its own first round, and that of the tile which follows it.
    first: Round,
    following: Round,
    /// The first row's, and the lines from a row to the next.
    sums: *mut Line,
    stride: usize,
}

/// # Safety
/// The tiles must be shaped for products of `GROUP` bytes, and the fields of `product` must be as they say.
pub(super) unsafe fn kernel<U: Amx, S: IntSimd, const GROUP: usize>(
    unit: U,
    simd: S,
    product: SuperblockProduct,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let SuperblockProduct { scheme, blocks, panels, rows, left, stride, .. } = product;
            let groups = blocks * BLOCK / GROUP;
            let rounds = groups.div_ceil(TURNS);
            for panel in 0..panels {
                remove_bias(simd, scheme.bias(), &mut product.scratch.codes[panel][..groups * GROUP / 4]);
                // Groups that only fill up a round meet rows of zeros, and adding -0 changes no float.
                product.scratch.scales[panel].groups[groups..rounds * TURNS].as_flattened_mut().fill(-0.0);
            }

            let codes = &product.scratch.codes;
            let first_round = |row: usize, panel: usize| Round {
                left: left
                    .as_ptr()
                    .wrapping_add(row)
                    .cast::<u8>()
                    .wrapping_add(std::mem::offset_of!(QuantisedRow, codes)),
                right: codes[panel].as_ptr().cast(),
            };
            let [slots @ .., padded] = &mut product.scratch.products;
            let pipeline = Pipeline::<U, S, GROUP> { unit, simd, slots: slots.as_mut_ptr() };
            // SAFETY: there is at least one tile of rows and one panel, and the caller vouches for the shapes.
            unrolled!(TURNS, |turn| unsafe { pipeline.start(first_round(0, 0), turn) });

            for row in (0..rows).step_by(TILE_ROWS) {
                let height = TILE_ROWS.min(rows - row);
                for panel in 0..panels {
                    let own =
                        product.sums.slice(row * stride + panel..(row + height - 1) * stride + panel + 1);
                    let mut tile = GroupTile {
                        left: left[row..row + TILE_ROWS].as_ptr(),
                        scales: &product.scratch.scales[panel],
                        rounds,
                        first: first_round(row, panel),
                        following: match (panel + 1 < panels, row + height < rows) {
                            (true, _) => first_round(row, panel + 1),
                            (false, true) => first_round(row + height, 0),
                            // The last tile starts a round that nobody reads.
                            (false, false) => first_round(row, panel),
                        },
                        sums: own.as_mut_ptr(),
                        stride,
                    };
                    if height < TILE_ROWS {
                        for (row, to) in padded.iter_mut().enumerate() {
                            *to = if row < height { own.get(row * stride) } else { [0.0; PANEL] };
                        }
                        (tile.sums, tile.stride) = (padded.as_mut_ptr(), 1);
                    }
                    // SAFETY: both tiles have sixteen rows in `left`, and this one as many of sums. Its first round
                    // was started above, or by the tile before.
                    unsafe { pipeline.add_groups(&tile, product.next) };
                    if height < TILE_ROWS {
                        for (row, &sums) in padded[..height].iter().enumerate() {
                            own.set(row * stride, sums);
                        }
                    }
                    PanelSums {
                        scheme,
                        scales: &product.scratch.scales[panel],
                        left: &left[row..row + height],
                        sums: own,
                        stride,
                    }
                    .add_offsets(simd, blocks);
                }
            }
        },
    );
}

/// Turns unsigned bytes into signed levels.
#[inline(always)]
fn remove_bias<S: IntSimd>(simd: S, bias: i32, lines: &mut [Line]) {
    // A level plus 128 fits a byte, so nothing carries.
    let to_128 = simd.splat_int(i32::from_ne_bytes([(128 - bias) as u8; 4]));
    let signs = simd.splat_int(i32::from_ne_bytes([0x80; 4]));
    for line in lines {
        *line = simd.as_floats((simd.as_ints(simd.vector(*line)) + to_128) ^ signs).to_array();
    }
}

/// The tiles, and a slot in memory for each turn's product.
struct Pipeline<U, S, const GROUP: usize> {
    unit: U,
    simd: S,
    slots: *mut SumTile,
}

impl<U: Amx, S: IntSimd, const GROUP: usize> Pipeline<U, S, GROUP> {
    /// The turns from one burst of prefetches to the next.
    const PERIOD: usize = SUPERBLOCK / GROUP / BURSTS;

    /// Starts the product of one of a round's groups, and stores that of two turns before. `turn` should be a constant.
    ///
    /// # Safety
    /// The tiles must be shaped for `GROUP`, and the round must be readable in sixteen rows and in the panel.
    #[inline(always)]
    unsafe fn start(&self, round: Round, turn: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match turn {
                0 => self.take_turn::<0, A0, B0, 2>(round),
                1 => self.take_turn::<1, A1, B1, 3>(round),
                2 => self.take_turn::<2, A0, B0, 0>(round),
                _ => self.take_turn::<3, A1, B1, 1>(round),
            }
        }
    }

    /// Its safety is that of [`Pipeline::start`].
    #[inline(always)]
    unsafe fn take_turn<const C: usize, const A: usize, const B: usize, const DONE: usize>(
        &self,
        round: Round,
    ) {
        let unit = self.unit;
        // SAFETY: the caller's promise, and there is a slot for each turn.
        unsafe {
            unit.load::<A>(round.left.add(C * GROUP), size_of::<QuantisedRow>());
            unit.load::<B>(round.right.add(C * GROUP * PANEL), LINE);
            unit.zero::<C>();
            unit.multiply::<C, A, B>(TileProduct::SignedSigned);
            unit.store::<DONE>(self.slots.add(DONE).cast(), LINE);
        }
    }

    /// Adds every group to the tile's sums, and starts the first round of the following tile.
    ///
    /// # Safety
    /// The tiles must be shaped for `GROUP`, and `tile` must describe valid memory.
    #[inline(always)]
    unsafe fn add_groups(&self, tile: &GroupTile, next: &mut Prefetches) {
        let simd = self.simd;
        let mut sums = [simd.zero(); TILE_ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            each_row!(|row| sums[row] = simd.vector(tile.sums.add(row * tile.stride).read()));
            for round in 0..tile.rounds {
                let next_k = (round + 1) * TURNS * GROUP;
                let ahead = match round + 1 < tile.rounds {
                    true => Round {
                        left: tile.first.left.add(next_k),
                        right: tile.first.right.add(next_k * PANEL),
                    },
                    false => tile.following,
                };
                let scales = (&raw const (*tile.scales).groups).cast::<Line>().add(round * TURNS);
                let row_scales =
                    (&raw const (*tile.left).scales).cast::<f32>().add(round * TURNS * GROUP / BLOCK);
                unrolled!(TURNS, |turn| {
                    self.start(ahead, turn);
                    let scale = simd.vector(scales.add(turn).read());
                    let row_scales = row_scales.add(turn * GROUP / BLOCK);
                    each_row!(|row| {
                        let dots = simd.as_ints(simd.vector((*self.slots.add(turn))[row]));
                        let row_scale =
                            simd.splat(row_scales.byte_add(row * size_of::<QuantisedRow>()).read());
                        sums[row] =
                            simd.compute_now((simd.to_floats(dots) * scale).mul_add(row_scale, sums[row]));
                    });
                    if turn.is_multiple_of(Self::PERIOD) {
                        next.fetch();
                    }
                });
            }
            each_row!(|row| tile.sums.add(row * tile.stride).write(sums[row].to_array()));
        }
    }
}
