//! Keeping a matrix unit as busy as it can be, with every operand in its registers.

use std::hint::black_box;

use opwright_simd::MatrixUnit;
use opwright_simd::amx::{Amx, ROW_BYTES, TILE_ROWS, TileGuard, TileProduct};

/// Two bf16 near 0.1, and four ordinary bytes. Zeros would draw less power, and could run at a higher clock.
const OPERAND: u32 = 0x3dcd_3dd3;

/// Multiplies bf16 or `bytes` for about a millisecond, and returns how many operations that was.
pub fn multiply_add(unit: MatrixUnit, bytes: bool) -> f64 {
    let word_products = match unit {
        #[cfg(target_arch = "x86_64")]
        MatrixUnit::Amx(unit) => tiles(unit, bytes, 1 << 15),
        MatrixUnit::AmxModel(unit) => tiles(unit, bytes, 1 << 8),
        #[cfg(target_arch = "aarch64")]
        MatrixUnit::Mmla(unit) if bytes => mmla::<true>(unit),
        #[cfg(target_arch = "aarch64")]
        MatrixUnit::Mmla(unit) => mmla::<false>(unit),
    };
    (2 * word_products * if bytes { 4 } else { 2 }) as f64
}

/// Four independent sums hide the latency of a product.
fn tiles(unit: impl Amx, bytes: bool, steps: usize) -> usize {
    const WORDS: usize = ROW_BYTES / 4;
    let operand = [[OPERAND; WORDS]; TILE_ROWS];
    let product = if bytes { TileProduct::SignedUnsigned } else { TileProduct::Bf16 };
    let _guard = TileGuard::new(unit);
    // SAFETY: the guard has made every tile whole, and so is `operand`.
    unsafe {
        unit.load::<4>(operand.as_ptr().cast(), ROW_BYTES);
        unit.load::<5>(operand.as_ptr().cast(), ROW_BYTES);
        for _ in 0..black_box(steps) {
            unit.multiply::<0, 4, 5>(product);
            unit.multiply::<1, 4, 5>(product);
            unit.multiply::<2, 4, 5>(product);
            unit.multiply::<3, 4, 5>(product);
        }
    }
    steps * 4 * TILE_ROWS * WORDS * WORDS
}

#[cfg(target_arch = "aarch64")]
fn mmla<const BYTES: bool>(unit: opwright_simd::mmla::Mmla) -> usize {
    use opwright_simd::mmla::Words;
    const STEPS: usize = 1 << 17;
    const CHAINS: usize = 24;
    unit.vectorize(
        #[inline(always)]
        || {
            let operand = Words::new([OPERAND; 4]);
            let mut sums = black_box([Words::ZERO; CHAINS]);
            for _ in 0..black_box(STEPS) {
                for sum in &mut sums {
                    *sum = unit.multiply::<BYTES>(*sum, operand, operand);
                }
            }
            black_box(sums);
        },
    );
    // Four sums of two words each.
    STEPS * CHAINS * 8
}
