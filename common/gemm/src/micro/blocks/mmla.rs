//! Arm's `smmla` for every block format: up to four rows by one panel.
//!
//! An instruction takes eight k of two rows and of two channels. Its register holds the first row's two sums, and
//! then the second's. The levels are interleaved for it once, and the rows as they are loaded.

use opwright_simd::IntSimd;
use opwright_simd::mmla::{Mmla, Words};

use super::matrix::{BURSTS, SuperblockProduct};
use super::{Expanded, Line};
use crate::blocks::{BLOCK, SUPERBLOCK, Scaling};
use crate::format::PANEL;
use crate::micro::step::unrolled;

/// Values of k in an instruction.
const KR: usize = 8;
/// Pairs of channels in a panel.
const COLUMNS: usize = PANEL / 2;

/// A register for each pair of channels: the levels of one instruction, or the sums of two rows.
type Registers = [Words; COLUMNS];

/// Panics unless the fields of `product` are as they say.
pub(super) fn kernel<S: IntSimd>(unit: Mmla, simd: S, product: SuperblockProduct) {
    let kernel = match (product.scheme.scaling, product.scheme.group) {
        (Scaling::Floats, BLOCK) => all_rows::<S, BLOCK, false>,
        (Scaling::Floats, _) => all_rows::<S, { BLOCK / 2 }, false>,
        (Scaling::TwoLevel, BLOCK) => all_rows::<S, BLOCK, true>,
        (Scaling::TwoLevel, _) => all_rows::<S, { BLOCK / 2 }, true>,
    };
    kernel(unit, simd, product);
}

fn all_rows<S: IntSimd, const GROUP: usize, const TWO_LEVEL: bool>(
    unit: Mmla,
    simd: S,
    mut product: SuperblockProduct,
) {
    unit.vectorize(
        #[inline(always)]
        || {
            for codes in &mut product.scratch.codes[..product.panels] {
                interleave(codes, product.blocks, product.scheme.bias() as u8);
            }
            for first in (0..product.rows).step_by(4) {
                for panel in 0..product.panels {
                    match product.rows - first {
                        ..=2 => tile::<S, GROUP, TWO_LEVEL, 1>(unit, simd, &mut product, first, panel),
                        _ => tile::<S, GROUP, TWO_LEVEL, 2>(unit, simd, &mut product, first, panel),
                    }
                }
            }
        },
    );
}

/// Rewrites each two lines of unsigned bytes as the [`Registers`] of their signed levels.
#[inline(always)]
fn interleave(codes: &mut Expanded, blocks: usize, bias: u8) {
    let all: &mut [Registers] = bytemuck::cast_slice_mut(codes);
    for registers in &mut all[..blocks * BLOCK / KR] {
        let lines = *registers;
        for quarter in 0..COLUMNS / 2 {
            let steps = [lines[quarter].sub_byte(bias), lines[COLUMNS / 2 + quarter].sub_byte(bias)];
            [registers[2 * quarter], registers[2 * quarter + 1]] = Words::zip(steps);
        }
    }
}

/// Adds the superblock to `PAIRS` pairs of rows, of which the last may lack its second.
#[inline(always)]
fn tile<S: IntSimd, const GROUP: usize, const TWO_LEVEL: bool, const PAIRS: usize>(
    unit: Mmla,
    simd: S,
    product: &mut SuperblockProduct,
    first: usize,
    panel: usize,
) {
    let SuperblockProduct { blocks, rows, sums: homes, stride, .. } = *product;
    let left = &product.left[first..first + 2 * PAIRS];
    let levels: &[Registers] = bytemuck::cast_slice(&product.scratch.codes[panel]);
    let scales = &product.scratch.scales[panel];
    let home = |row: usize| (first + row < rows).then_some((first + row) * stride + panel);

    let mut sums = [[Words::ZERO; COLUMNS]; PAIRS];
    if !TWO_LEVEL {
        let load = |row| home(row).map_or([0.0; PANEL], |home| homes.get(home));
        unrolled!(PAIRS, |pair| sums[pair] = zip_rows([load(2 * pair), load(2 * pair + 1)]));
    }
    for group in 0..SUPERBLOCK.min(blocks * BLOCK) / GROUP {
        if group.is_multiple_of(SUPERBLOCK / GROUP / BURSTS) {
            product.next.fetch();
        }
        let mut operands = [[Words::ZERO; BLOCK / KR]; PAIRS];
        let mut row_scales = [Words::ZERO; PAIRS];
        unrolled!(PAIRS, |pair| {
            let (upper, lower) = (&left[2 * pair], &left[2 * pair + 1]);
            for half in 0..GROUP / KR / 2 {
                let at = group * GROUP / KR / 2 + half;
                let load = |codes: &[i32]| bytemuck::cast::<[i32; 4], Words>(codes.as_chunks().0[at]);
                [operands[pair][2 * half], operands[pair][2 * half + 1]] =
                    Words::zip_halves([load(&upper.codes), load(&lower.codes)]);
            }
            let (upper, lower) = (upper.scales[group * GROUP / BLOCK], lower.scales[group * GROUP / BLOCK]);
            row_scales[pair] = bytemuck::cast([upper, upper, lower, lower]);
        });
        unrolled!(COLUMNS, |column| {
            let mut dots = [Words::ZERO; PAIRS];
            for step in 0..GROUP / KR {
                let levels = levels[group * GROUP / KR + step][column];
                unrolled!(PAIRS, |pair| dots[pair] =
                    unit.multiply_signed(dots[pair], operands[pair][step], levels));
            }
            let scale = Words::splat_half(bytemuck::cast::<[f32; 2], u64>(
                scales.groups[group].as_chunks().0[column],
            ));
            unrolled!(PAIRS, |pair| {
                sums[pair][column] = match TWO_LEVEL {
                    true => dots[pair].mul_add_ints(scale, sums[pair][column]),
                    false => {
                        dots[pair].scale_ints(scale).mul_add_floats(row_scales[pair], sums[pair][column])
                    }
                };
            });
        });
    }

    let mut lines = [[[0.0; PANEL]; 2]; PAIRS];
    unrolled!(PAIRS, |pair| lines[pair] = unzip_rows(sums[pair]));
    let lines = lines.as_flattened();
    let own = product.panel_sums(panel, first, 2 * PAIRS);
    if TWO_LEVEL {
        own.add_totals(
            simd,
            #[inline(always)]
            |row| simd.as_ints(simd.vector(lines[row])),
        );
    } else {
        unrolled!(2 * PAIRS, |row| if let Some(home) = home(row) {
            homes.set(home, lines[row]);
        });
        own.add_offsets(simd, blocks);
    }
}

/// Two rows of sums, as the instruction has them.
#[inline(always)]
fn zip_rows(rows: [Line; 2]) -> Registers {
    let [upper, lower]: [[Words; COLUMNS / 2]; 2] = bytemuck::cast(rows);
    let mut zipped = [[Words::ZERO; 2]; COLUMNS / 2];
    for quarter in 0..COLUMNS / 2 {
        zipped[quarter] = Words::zip_halves([upper[quarter], lower[quarter]]);
    }
    bytemuck::cast(zipped)
}

/// The inverse of [`zip_rows`].
#[inline(always)]
fn unzip_rows(zipped: Registers) -> [Line; 2] {
    let zipped: [[Words; 2]; COLUMNS / 2] = bytemuck::cast(zipped);
    let [mut upper, mut lower] = [[Words::ZERO; COLUMNS / 2]; 2];
    for quarter in 0..COLUMNS / 2 {
        [upper[quarter], lower[quarter]] = Words::zip_halves(zipped[quarter]);
    }
    bytemuck::cast([upper, lower])
}
