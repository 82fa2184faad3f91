//! The tile instructions in software. Their results have the hardware's bits, and they panic where it faults.

use std::array::from_fn;
use std::cell::RefCell;

use super::{Amx, ROW_BYTES, TILE_ROWS, TileConfig, TileProduct};

const WORDS: usize = ROW_BYTES / 4;
const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xff << 23;

/// The lowest bits of a word hold its first value of k. What lies outside a tile's shape is zero.
type Row = [u32; WORDS];
type Tile = [Row; TILE_ROWS];

struct Registers {
    config: TileConfig,
    tiles: [Tile; 8],
}

const RELEASED: Registers = Registers {
    config: TileConfig { palette: 0, ..TileConfig::new(&[]) },
    tiles: [[[0; WORDS]; TILE_ROWS]; 8],
};

thread_local! {
    static REGISTERS: RefCell<Registers> = const { RefCell::new(RELEASED) };
}

/// A processor with AMX, as far as its tile instructions go.
#[derive(Clone, Copy, Debug)]
pub struct Model;

impl Amx for Model {
    fn config(self) -> TileConfig {
        REGISTERS.with_borrow(|registers| registers.config)
    }

    unsafe fn set_config(self, config: &TileConfig) {
        if config.palette == 0 {
            return REGISTERS.set(RELEASED);
        }
        assert!(config.palette == 1, "#GP: there is no palette {}", config.palette);
        assert!(config.reserved == [0; 14], "#GP: a reserved byte is set");
        for (tile, (&rows, &bytes)) in config.rows.iter().zip(&config.row_bytes).enumerate() {
            let fits = tile < 8 && usize::from(rows) <= TILE_ROWS && usize::from(bytes) <= ROW_BYTES;
            let valid = (rows, bytes) == (0, 0) || (fits && rows > 0 && bytes > 0);
            assert!(valid, "#GP: tile {tile} cannot have {rows} rows of {bytes} bytes");
        }
        REGISTERS.set(Registers { config: *config, ..RELEASED });
    }

    unsafe fn zero<const T: usize>(self) {
        zero(T);
    }

    unsafe fn load<const T: usize>(self, from: *const u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe { load(T, from, stride) }
    }

    unsafe fn load_streaming<const T: usize>(self, from: *const u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe { load(T, from, stride) }
    }

    unsafe fn store<const T: usize>(self, to: *mut u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe { store(T, to, stride) }
    }

    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self, product: TileProduct) {
        multiply(product, [C, A, B]);
    }
}

impl Registers {
    fn expect_configured(&self, tile: usize) {
        assert!(self.config.palette == 1, "#UD: the tiles are not configured");
        assert!(self.config.rows[tile] > 0, "#UD: tile {tile} is not configured");
    }

    /// The rows of a tile, and the words in each.
    fn shape(&self, tile: usize) -> (usize, usize) {
        self.expect_configured(tile);
        let bytes = usize::from(self.config.row_bytes[tile]);
        assert!(bytes % 4 == 0, "#UD: tile {tile} has rows of {bytes} bytes");
        (self.config.rows[tile].into(), bytes / 4)
    }

    /// The rows that a load or a store moves, with their numbers. It resumes at `start_row`, and clears that.
    fn moved_rows(&mut self, tile: usize) -> impl Iterator<Item = (usize, &mut [u8])> {
        let (rows, words) = self.shape(tile);
        let start = usize::from(std::mem::take(&mut self.config.start_row));
        assert!(start < rows, "#UD: tile {tile} has no row {start} to start at");
        let all = self.tiles[tile][..rows].iter_mut();
        all.map(move |row| bytemuck::cast_slice_mut(&mut row[..words])).enumerate().skip(start)
    }
}

fn zero(tile: usize) {
    REGISTERS.with_borrow_mut(|registers| {
        registers.expect_configured(tile);
        (registers.tiles[tile], registers.config.start_row) = (Tile::default(), 0);
    });
}

/// # Safety
/// As for [`Amx::load`].
unsafe fn load(tile: usize, from: *const u8, stride: usize) {
    REGISTERS.with_borrow_mut(|registers| {
        for (index, row) in registers.moved_rows(tile) {
            // SAFETY: the caller vouches for each row.
            unsafe { from.add(index * stride).copy_to_nonoverlapping(row.as_mut_ptr(), row.len()) };
        }
    });
}

/// # Safety
/// As for [`Amx::store`].
unsafe fn store(tile: usize, to: *mut u8, stride: usize) {
    REGISTERS.with_borrow_mut(|registers| {
        for (index, row) in registers.moved_rows(tile) {
            // SAFETY: the caller vouches for each row.
            unsafe { to.add(index * stride).copy_from_nonoverlapping(row.as_ptr(), row.len()) };
        }
    });
}

fn multiply(product: TileProduct, tiles: [usize; 3]) {
    REGISTERS.with_borrow_mut(|registers| {
        let shapes @ [(m, n), (a_rows, k), b_shape] = tiles.map(|tile| registers.shape(tile));
        assert!(a_rows == m && b_shape == (k, n), "#UD: C, A and B have the shapes {shapes:?}");
        registers.config.start_row = 0;
        let [c, a, b] = registers.tiles.get_disjoint_mut(tiles).expect("#UD: a product names a tile twice");
        let (b, b_is_moderate) = (&b[..k], b.iter().all(has_moderate_pairs));
        for (sums, a) in c.iter_mut().zip(&*a).take(m) {
            let new = match product {
                TileProduct::Bf16 if b_is_moderate && has_moderate_pairs(a) && has_moderate_sums(sums) => {
                    dot_bf16(sums, a, b, |a, b, c| (float(a) * float(b) + float(c)).to_bits())
                }
                TileProduct::Bf16 => dot_bf16(sums, a, b, fused_multiply_add),
                TileProduct::SignedSigned => dot_bytes::<true, true>(sums, a, b),
                TileProduct::SignedUnsigned => dot_bytes::<true, false>(sums, a, b),
                TileProduct::UnsignedSigned => dot_bytes::<false, true>(sums, a, b),
                TileProduct::UnsignedUnsigned => dot_bytes::<false, false>(sums, a, b),
            };
            sums[..n].copy_from_slice(&new[..n]);
        }
    });
}

/// One row of C. Its sums wrap.
fn dot_bytes<const SIGNED_A: bool, const SIGNED_B: bool>(sums: &Row, a: &Row, b: &[Row]) -> Row {
    // Bytes 0 and 2 of a word, or 1 and 3, each widened to 16 bits.
    let widen = |word: u32, odd: u32, signed: bool| {
        let halves: [u16; 2] = bytemuck::cast(word << (8 - 8 * odd));
        halves.map(|half| if signed { half as i16 >> 8 } else { (half >> 8) as i16 })
    };
    let mut sums = *sums;
    for (&a, b) in a.iter().zip(b) {
        for odd in 0..2 {
            let a = widen(a, odd, SIGNED_A).map(i32::from);
            for (sum, &b) in sums.iter_mut().zip(b) {
                let b = widen(b, odd, SIGNED_B).map(i32::from);
                *sum = sum.wrapping_add_signed(a[0].wrapping_mul(b[0]).wrapping_add(a[1].wrapping_mul(b[1])));
            }
        }
    }
    sums
}

/// One row of C. The even k and the odd k each have a chain of multiply-adds that starts at +0, and then the
/// result is `c + (even + odd)`.
fn dot_bf16(sums: &Row, a: &Row, b: &[Row], multiply_add: impl Fn(u32, u32, u32) -> u32) -> Row {
    let (mut even, mut odd) = ([0; WORDS], [0; WORDS]);
    for (&a, b) in a.iter().zip(b) {
        for column in 0..WORDS {
            even[column] = multiply_add(a << 16, b[column] << 16, even[column]);
            odd[column] = multiply_add(a & !0xffff, b[column] & !0xffff, odd[column]);
        }
    }
    let add = |first, second| multiply_add(first, 1f32.to_bits(), second);
    from_fn(|column| add(sums[column], add(even[column], odd[column])))
}

#[inline(always)]
fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

/// `a * b + c`, rounded to nearest even. Subnormal operands and results are zeros, and the first NaN wins.
fn fused_multiply_add(a: u32, b: u32, c: u32) -> u32 {
    const QUIET: u32 = 1 << 22;
    if let Some(nan) = [a, b, c].into_iter().find(|&bits| float(bits).is_nan()) {
        return nan | QUIET;
    }
    let read = |bits: u32| f64::from(float(if bits & EXPONENT == 0 { bits & SIGN } else { bits }));
    // No product here has more than 24 significant bits, so rounding to `f64` first changes nothing.
    let sum = read(a) * read(b) + read(c);
    if sum.is_nan() {
        return SIGN | EXPONENT | QUIET;
    }
    // Whether it underflows is judged after rounding to 24 bits, as if the exponent had no lower limit.
    let underflows = ((sum * 65536.0) as f32).abs() < f32::MIN_POSITIVE * 65536.0;
    (sum as f32).to_bits() & if underflows { SIGN } else { !0 }
}

// With moderate operands, ordinary arithmetic gives the same bits as `fused_multiply_add`, and vectorises: every
// product is exact, and every sum is finite and a multiple of the least normal number.

fn has_moderate_pairs(row: &Row) -> bool {
    row.iter().fold(true, |all, &pair| all & is_within(pair << 16, 56) & is_within(pair & !0xffff, 56))
}

fn has_moderate_sums(row: &Row) -> bool {
    row.iter().fold(true, |all, &sum| all & is_within(sum, 103))
}

/// Whether an `f32` is zero, or its exponent is at most this far from zero.
#[inline(always)]
fn is_within(bits: u32, limit: u32) -> bool {
    (bits & !SIGN == 0) | ((bits >> 23 & 0xff).wrapping_sub(127 - limit) <= 2 * limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_arithmetic_has_the_same_bits_at_the_edges_of_its_range() {
        let mut state = 1u64;
        let mut draw = |exponents: &[u32]| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let bits = (state >> 32) as u32;
            // Few distinct fractions, so that sums cancel down to their last bits.
            bits & (SIGN | 0x0001_0001) | exponents[(bits >> 8 & 0xff) as usize % exponents.len()] << 23
        };
        for (factors, sums) in [(&[71][..], &[24][..]), (&[183], &[230]), (&[71, 72, 183], &[24, 25, 127])] {
            for _ in 0..1000 {
                let [a, b @ ..]: [Row; 17] =
                    from_fn(|_| from_fn(|_| draw(factors) >> 16 | draw(factors) & !0xffff));
                let c = from_fn(|_| draw(sums));
                assert!(has_moderate_pairs(&a) && b.iter().all(has_moderate_pairs) && has_moderate_sums(&c));
                let fast = dot_bf16(&c, &a, &b, |a, b, c| (float(a) * float(b) + float(c)).to_bits());
                assert_eq!(fast, dot_bf16(&c, &a, &b, fused_multiply_add));
            }
        }
    }
}
