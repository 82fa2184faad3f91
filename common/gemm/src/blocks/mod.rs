//! Weights that are quantised in blocks along K, and multiplied as integers.
//!
//! Every such format is `scale * level[code] + offset`, with one level of scales or two. A [`Format`] says which,
//! and how its scales are stored. Kernels, packing and unpacking follow from that, so a new format is a module in
//! [`formats`] and a line in its list.
//!
//! # Bytes
//!
//! A panel is a run of *superblocks*, each of eight *blocks* of 32 values of k. The last may have fewer blocks. A
//! superblock is a [header](scales), padded to a whole line, and then the [codes](bits) of its blocks. So kernels
//! read a panel strictly in order.
//!
//! If K is permuted, all the panels are followed by K 32-bit indices for each matrix: the k of each stored code.

pub(crate) mod bits;
pub(crate) mod fields;
pub(crate) mod formats;
pub(crate) mod scales;

use std::fmt;

use opwright_core::Token;
use opwright_simd::IntSimd;

use self::fields::Fields;
use self::scales::{Header, HeaderMut, ScalesMut};
use crate::format::{LINE, PANEL};
use crate::micro::blocks::BlockKernels;

/// Values of k in a block.
pub(crate) const BLOCK: usize = 32;
/// Values of k in a superblock, and its blocks.
pub(crate) const SUPERBLOCK: usize = 256;
pub(crate) const BLOCKS: usize = SUPERBLOCK / BLOCK;

/// The integers that codes stand for.
#[derive(Clone, Copy)]
pub(crate) enum Levels {
    /// The code less this.
    Less(u8),
    /// An entry for each 4-bit code.
    Table([i8; 16]),
}

/// How sums of codes become floats.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// Each group has a float. Activations get a scale for each block.
    Floats,
    /// Each group has an integer of at most 8 bits, and the superblock a float. Activations get a scale for each
    /// superblock, so its whole sum is an exact integer.
    TwoLevel,
}

/// What a group has beside its scale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Offsets {
    None,
    /// `scale * level + minimum`, where the minimum is scaled as the scale is.
    Minimum,
    /// `scale * (level - zero_point)`.
    ZeroPoint,
}

/// All that a kernel needs to know of a format.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    /// In a code: 2 to 6, or 8.
    pub(crate) bits: usize,
    pub(crate) levels: Levels,
    /// Values of k that are summed before a scale is applied: 16 or 32.
    pub(crate) group: usize,
    pub(crate) scaling: Scaling,
    pub(crate) offsets: Offsets,
}

impl Scheme {
    /// A float for each block, and no offsets.
    pub(crate) const fn new(bits: usize, levels: Levels) -> Self {
        Self { bits, levels, group: BLOCK, scaling: Scaling::Floats, offsets: Offsets::None }
    }

    pub(crate) const fn two_level(self, group: usize) -> Self {
        Self { group, scaling: Scaling::TwoLevel, ..self }
    }

    pub(crate) const fn with(self, offsets: Offsets) -> Self {
        Self { offsets, ..self }
    }

    /// The least level and the greatest.
    const fn range(&self) -> (i32, i32) {
        match &self.levels {
            Levels::Less(zero) => (-(*zero as i32), (1 << self.bits) - 1 - *zero as i32),
            Levels::Table(table) => {
                let (mut least, mut greatest, mut code) = (0, 0, 0);
                while code < table.len() {
                    let level = table[code] as i32;
                    least = if level < least { level } else { least };
                    greatest = if level > greatest { level } else { greatest };
                    code += 1;
                }
                (least, greatest)
            }
        }
    }

    /// How many steps' products of pairs add up in 16 bits, whatever the codes and the activations: a power of two.
    pub(crate) const fn steps_in_16_bits(&self) -> usize {
        let (least, greatest) = self.range();
        let magnitude = if -least > greatest { -least } else { greatest };
        1 << (i16::MAX as i32 / (2 * 127 * magnitude)).ilog2()
    }

    /// Whether it has negative levels so large that a group's sum does not fit 16 bits. Where bytes are multiplied in
    /// pairs, such levels are taken with their signs.
    pub(crate) const fn is_wide(&self) -> bool {
        self.range().0 < 0 && self.steps_in_16_bits() < self.group / 4
    }

    /// What is added to each level to make the unsigned byte that a code is decoded to.
    pub(crate) const fn bias(&self) -> i32 {
        if self.is_wide() { 128 } else { -self.range().0 }
    }
}

/// A way to store codes and scales.
pub(crate) trait Format: 'static {
    const SCHEME: Scheme;
    /// The values of k that have one *entry* in the header, and its bytes for each channel.
    const VALUES: usize;
    const ENTRY_BYTES: usize;
    /// What an entry holds, for a GPU.
    const FIELDS: Fields;

    /// Reads an entry for all the channels of a panel. It must be `#[inline(always)]`.
    fn load_scales<S: IntSimd>(simd: S, entry: Header<S>, to: ScalesMut<S>);
}

/// A format that GGUF files hold, as blocks of [`Format::VALUES`].
pub(crate) trait Gguf: Format {
    /// In one of the file's blocks.
    const BYTES: usize;

    /// Takes one apart, into `codes`, which start as zeros, and an entry.
    fn split(block: &[u8], codes: &mut [u8], entry: HeaderMut);
}

/// A [`Format`] as data.
pub(crate) struct Definition {
    pub(crate) name: &'static str,
    pub(crate) scheme: Scheme,
    pub(crate) values: usize,
    pub(crate) entry_bytes: usize,
    pub(crate) fields: Fields,
    pub(crate) kernels: fn(Token) -> &'static BlockKernels,
}

impl Definition {
    pub(crate) const fn of<F: Format>(name: &'static str) -> Self {
        let Scheme { bits, levels, group, scaling, offsets } = F::SCHEME;
        assert!(
            SUPERBLOCK.is_multiple_of(F::VALUES) && F::VALUES >= BLOCK && (group == 16 || group == BLOCK)
        );
        match levels {
            Levels::Less(zero) => {
                assert!(zero as i32 == F::SCHEME.bias(), "wide codes must be centred bytes")
            }
            Levels::Table(_) => assert!(bits == 4 && F::SCHEME.range().0 > -128),
        }
        match scaling {
            Scaling::Floats => assert!(group == BLOCK || matches!(offsets, Offsets::None)),
            Scaling::TwoLevel => assert!(F::VALUES == SUPERBLOCK && !matches!(offsets, Offsets::ZeroPoint)),
        }
        assert!(F::FIELDS.integer_scales.is_some() == matches!(scaling, Scaling::TwoLevel));
        assert!(F::FIELDS.offset.is_none() == matches!(offsets, Offsets::None));
        let kernels = BlockKernels::of::<F>;
        Self {
            name,
            scheme: F::SCHEME,
            values: F::VALUES,
            entry_bytes: F::ENTRY_BYTES,
            fields: F::FIELDS,
            kernels,
        }
    }
}

/// A format, with the choices that a weight in it has.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub(crate) definition: &'static Definition,
    /// The values of k that share an entry: the definition's, or a greater power of two up to a superblock.
    pub(crate) span: usize,
    /// Whether the codes are stored in another order along K, which brings each group's together.
    pub(crate) permuted: bool,
}

impl Blocks {
    pub(crate) fn scheme(&self) -> &'static Scheme {
        &self.definition.scheme
    }

    /// The bytes that the codes of so many blocks of a panel take.
    #[inline(always)]
    pub(crate) fn code_bytes(&self, blocks: usize) -> usize {
        blocks * self.scheme().bits * LINE
    }

    /// The entries that so many blocks have.
    #[inline(always)]
    pub(crate) fn entries(&self, blocks: usize) -> usize {
        (blocks * BLOCK + self.span - 1) >> self.span.trailing_zeros()
    }

    /// The bytes that come before the codes, in a superblock of so many blocks.
    #[inline(always)]
    pub(crate) fn header_bytes(&self, blocks: usize) -> usize {
        (self.entries(blocks) * self.definition.entry_bytes * PANEL).next_multiple_of(LINE)
    }

    /// The bytes in a superblock of so many blocks.
    #[inline(always)]
    pub(crate) fn superblock_bytes(&self, blocks: usize) -> usize {
        self.header_bytes(blocks) + self.code_bytes(blocks)
    }

    /// The bytes in a panel of so many blocks.
    pub(crate) fn panel_bytes(&self, blocks: usize) -> usize {
        let whole = (blocks / BLOCKS).saturating_mul(self.superblock_bytes(BLOCKS));
        whole.saturating_add(self.superblock_bytes(blocks % BLOCKS))
    }
}

impl PartialEq for Blocks {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.definition, other.definition)
            && (self.span, self.permuted) == (other.span, other.permuted)
    }
}

impl Eq for Blocks {}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} number {}", self.definition.name, self.number(0))
    }
}
