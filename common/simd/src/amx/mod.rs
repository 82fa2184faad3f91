//! Intel's Advanced Matrix Extensions: eight tile registers, and products of whole tiles.
//!
//! A kernel is generic over [`Amx`], which has a method for each instruction and nothing else. The same
//! code thus runs on the `Hardware` and on the [`Model`].

#[cfg(target_arch = "x86_64")]
mod hardware;
mod model;

use std::marker::PhantomData;

#[cfg(target_arch = "x86_64")]
pub use self::hardware::Hardware;
pub use self::model::Model;

/// The most rows in a tile.
pub const TILE_ROWS: usize = 16;
/// The most bytes in a row of a tile.
pub const ROW_BYTES: usize = 64;

/// Why a process may not use the tiles of a processor that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// XCR0 lacks the tile state.
    #[error("the operating system has not enabled it; Linux does from 5.16 on")]
    NotEnabled,
    /// `arch_prctl` failed with `ENOSPC`.
    #[error("Linux refused it, since a thread's signal stack (sigaltstack) is too small to hold the tiles")]
    SmallSignalStack,
    /// `arch_prctl` failed with this other error.
    #[error("Linux refused it: arch_prctl: {}", std::io::Error::from_raw_os_error(*.0))]
    Denied(i32),
}

/// The operand of `ldtilecfg`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct TileConfig {
    /// 1, or 0 to release the tiles.
    pub palette: u8,
    /// Where an interrupted load or store resumes.
    pub start_row: u8,
    /// Zero.
    pub reserved: [u8; 14],
    /// The bytes in a row of each tile. Those past the eighth are zero.
    pub row_bytes: [u16; 16],
    /// The rows of each tile. Those past the eighth are zero.
    pub rows: [u8; 16],
}

impl TileConfig {
    /// Gives the first tiles these rows and bytes in a row, and leaves the others unusable.
    pub const fn new(shapes: &[(usize, usize)]) -> Self {
        let mut config =
            Self { palette: 1, start_row: 0, reserved: [0; 14], row_bytes: [0; 16], rows: [0; 16] };
        let mut tile = 0;
        while tile < shapes.len() {
            (config.rows[tile], config.row_bytes[tile]) = (shapes[tile].0 as u8, shapes[tile].1 as u16);
            tile += 1;
        }
        config
    }

    /// All eight tiles at their largest.
    pub const FULL: Self = Self::new(&[(TILE_ROWS, ROW_BYTES); 8]);
}

/// An instruction that adds `A * B` to C. Each 32-bit word of A and B holds consecutive values of k, so
/// a row of B is a line of a packed panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileProduct {
    /// `tdpbf16ps`: pairs of bf16, into `f32`.
    Bf16,
    /// `tdpbssd`: signed bytes by signed bytes, into `i32`.
    SignedSigned,
    /// `tdpbsud`: A's bytes are signed, and B's unsigned.
    SignedUnsigned,
    /// `tdpbusd`.
    UnsignedSigned,
    /// `tdpbuud`.
    UnsignedUnsigned,
}

/// The tile instructions. Tiles are named by constants below 8, and belong to the calling thread.
///
/// Every unsafe method needs a configuration in which its tiles exist and their shapes fit. Without one the
/// hardware faults, and the model panics.
pub trait Amx: Copy {
    /// `sttilecfg`. It gives zeros while the tiles are released.
    fn config(self) -> TileConfig;

    /// `ldtilecfg`, which also zeroes every tile.
    ///
    /// # Safety
    /// `config` must be valid.
    unsafe fn set_config(self, config: &TileConfig);

    /// `tilezero`.
    ///
    /// # Safety
    /// See [`Amx`].
    unsafe fn zero<const T: usize>(self);

    /// `tileloadd`.
    ///
    /// # Safety
    /// Each of the tile's rows, `stride` bytes apart, must be readable.
    unsafe fn load<const T: usize>(self, from: *const u8, stride: usize);

    /// `tileloaddt1`: a load that spares the first-level cache.
    ///
    /// # Safety
    /// As for [`Amx::load`].
    unsafe fn load_streaming<const T: usize>(self, from: *const u8, stride: usize);

    /// `tilestored`.
    ///
    /// # Safety
    /// Each of the tile's rows, `stride` bytes apart, must be writable.
    unsafe fn store<const T: usize>(self, to: *mut u8, stride: usize);

    /// `C += A * B`, on three different tiles.
    ///
    /// # Safety
    /// See [`Amx`].
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(self, product: TileProduct);
}

/// Keeps this thread's tiles in one configuration, and then puts back the configuration that it found.
///
/// Other libraries use the tiles on the same threads. torch releases them after each of its calls, so ours can
/// never be assumed to last; ggml configures each thread once and trusts that, so its own must come back.
/// What the tiles hold is not kept: the calling convention lets any call overwrite it. Guards on one
/// thread must be dropped in the reverse of the order in which they were made.
pub struct TileGuard<U: Amx> {
    unit: U,
    found: TileConfig,
    on_one_thread: PhantomData<*mut u8>,
}

impl<U: Amx> TileGuard<U> {
    /// Sets [`TileConfig::FULL`]. It takes about 150 ns, and so does the drop.
    pub fn new(unit: U) -> Self {
        Self::with_depth(unit, TILE_ROWS)
    }

    /// Shapes the tiles for products that take so many `words` of each row of A. Tiles 0 to 3 are for C, 4 and 5 for
    /// A, and 6 and 7 for B. Panics unless there are 1 to 16 words.
    pub fn with_depth(unit: U, words: usize) -> Self {
        assert!((1..=TILE_ROWS).contains(&words));
        let [c, a, b] = [(TILE_ROWS, ROW_BYTES), (TILE_ROWS, 4 * words), (words, ROW_BYTES)];
        let found = unit.config();
        // SAFETY: the configuration is valid.
        unsafe { unit.set_config(&TileConfig::new(&[c, c, c, c, a, a, b, b])) };
        Self { unit, found, on_one_thread: PhantomData }
    }
}

impl<U: Amx> Drop for TileGuard<U> {
    fn drop(&mut self) {
        // SAFETY: the unit itself gave this configuration. Zeros release the tiles.
        unsafe { self.unit.set_config(&self.found) }
    }
}
