//! What blocking and packing have to know about each microkernel. The terms are those of BLIS (Van Zee and
//! van de Geijn, 2015): a microkernel sums an MR by NR tile over KC values of k.
//!
//! K is counted in *steps*. A step is one line of a panel: 1 `f32`, 2 values of 16 bits or 4 bytes for each column.

use opwright_core::{DType, Isa};
use opwright_simd::Feature;
use opwright_simd::amx::TILE_ROWS;

use super::{MAX_PANELS, blocks, codes, dots, vector};
use crate::blocks::{Scaling, Scheme};
use crate::format::PANEL;

/// A microkernel, on any machine. [`VectorKernel`](super::VectorKernel), [`CodeKernels`](super::CodeKernels) and
/// [`MatrixKernel`](super::MatrixKernel) run them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Microkernel {
    pub(crate) name: &'static str,
    /// What the instruction set must have.
    pub(crate) needs: Option<Feature>,
    /// What a thread must do before it calls the kernel, and undo afterwards.
    pub(crate) setup: Setup,
    /// The type of a panel's elements. `u8` stands for signed codes with 128 added.
    pub(crate) right: DType,
    /// The type in which it reads the left operand.
    pub(crate) left: DType,
    pub(crate) left_layout: LeftLayout,
    /// The rows and the columns of its register tile. A tile of fewer rows may be wider.
    pub(crate) mr: usize,
    pub(crate) nr: usize,
    /// The steps that one instruction takes.
    pub(crate) kr: usize,
    /// The most steps of a call, if an operand has to stay in the first-level cache.
    pub(crate) max_kc: usize,
    /// The panels that are multiplied and prefetched together: the width of a block of the weight.
    pub(crate) block_panels: usize,
    /// It reads left rows in multiples of this. Those past the last may hold anything.
    pub(crate) row_multiple: usize,
    /// With fewer rows, the vector kernel is the better one for a packed weight.
    pub(crate) min_rows: usize,
    /// How much of the 128 in each stored code reaches the sums.
    pub(crate) code_excess: i32,
    /// Roughly, to tell how many threads a product is worth.
    pub(crate) flops_per_cycle: f64,
}

/// See [`Microkernel::setup`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    None,
    /// Hold a [`TileGuard`](opwright_simd::amx::TileGuard) for products of KR steps.
    ConfigureTiles,
}

/// How a kernel can read its left operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeftLayout {
    /// Element by element, through a pointer for each row. Gathered and transposed rows need no copy.
    Any,
    /// Evenly spaced rows that are consecutive along K. It is fastest [packed](super::left).
    RowsOrPacked,
    /// Only [packed](super::left).
    Packed,
}

/// Four tiles of sums, two of A and two of B. Its 32 KiB of B stay in the first-level cache while A streams past.
/// The sizes are those of the fastest loop nest that was measured on Sapphire Rapids, with N and K from 2048 to 8192.
const AMX_BF16: Microkernel = Microkernel {
    name: "amx_bf16",
    needs: Some(Feature::Amx),
    setup: Setup::ConfigureTiles,
    right: DType::Bf16,
    left: DType::Bf16,
    left_layout: LeftLayout::RowsOrPacked,
    mr: 2 * TILE_ROWS,
    nr: 2 * PANEL,
    kr: TILE_ROWS,
    max_kc: 16 * TILE_ROWS,
    block_panels: 2,
    row_multiple: TILE_ROWS,
    // One row is bound by memory either way, and so a row has the same bits in any batch.
    min_rows: 1,
    code_excess: 0,
    flops_per_cycle: 512.0,
};

const AMX_INT8: Microkernel = Microkernel {
    name: "amx_int8",
    right: DType::U8,
    left: DType::I8,
    code_excess: 128,
    flops_per_cycle: 1024.0,
    ..AMX_BF16
};

/// 24 registers of 2 by 2 sums. Two lines of a panel are interleaved as they are loaded, and a tall tile shares
/// that cost among the most rows. No size here has been timed.
const BFMMLA: Microkernel = Microkernel {
    name: "bfmmla",
    needs: Some(Feature::Mmla),
    setup: Setup::None,
    right: DType::Bf16,
    left: DType::Bf16,
    left_layout: LeftLayout::Packed,
    mr: 12,
    nr: 8,
    kr: 2,
    max_kc: 512,
    block_panels: MAX_PANELS,
    row_multiple: 2,
    // For two rows, the interleaving takes as many instructions as it saves.
    min_rows: 4,
    code_excess: 0,
    flops_per_cycle: 96.0,
};

const USMMLA: Microkernel = Microkernel {
    name: "usmmla",
    right: DType::U8,
    left: DType::I8,
    code_excess: 128,
    flops_per_cycle: 192.0,
    ..BFMMLA
};

/// Block formats with two levels of scales: two tiles of rows, by the two planes of a panel. As for every kernel of a
/// block format, `max_kc` counts superblocks. With two, 512 rows of them take less of the second-level cache than
/// their sums.
const AMX_PLANES: Microkernel = Microkernel {
    name: "amx_planes",
    nr: PANEL,
    max_kc: 2,
    block_panels: blocks::matrix::PANELS,
    // Where a stand-alone kernel of this design, and one by groups, overtook VNNI on Sapphire Rapids at N = K = 4096.
    min_rows: 8,
    code_excess: 0,
    flops_per_cycle: 320.0,
    ..AMX_INT8
};

/// Block formats with a float for each group. An instruction takes one group, which sets `kr`.
const AMX_GROUPS: Microkernel =
    Microkernel { name: "amx_groups", mr: TILE_ROWS, flops_per_cycle: 256.0, ..AMX_PLANES };

/// Any block format, in 16 registers of 2 by 2 sums.
const SMMLA: Microkernel = Microkernel {
    name: "smmla_blocks",
    mr: 4,
    nr: PANEL,
    max_kc: 4,
    block_panels: blocks::matrix::PANELS,
    // By the count of instructions, expanding the codes pays once the vector kernel would decode them twice.
    min_rows: 5,
    code_excess: 0,
    ..USMMLA
};

impl Microkernel {
    /// The kernel on the matrix unit of `isa` for panels of `right`, if there is one.
    #[inline]
    pub(crate) fn matrix(isa: Isa, right: DType) -> Option<Self> {
        [&AMX_BF16, &AMX_INT8, &BFMMLA, &USMMLA]
            .into_iter()
            .find(|kernel| kernel.right == right && kernel.runs_on(isa))
            .copied()
    }

    /// The kernel on the matrix unit of `isa` for a block format, if there is one.
    #[inline]
    pub(crate) fn matrix_for_blocks(isa: Isa, scheme: &Scheme) -> Option<Self> {
        let amx = match scheme.scaling {
            Scaling::Floats => Self { kr: scheme.group / 4, ..AMX_GROUPS },
            Scaling::TwoLevel => AMX_PLANES,
        };
        [amx, SMMLA].into_iter().find(|kernel| kernel.runs_on(isa))
    }

    /// The kernel in vector registers for `right`. Every instruction set has one for every type.
    #[inline]
    pub(crate) fn vector(isa: Isa, right: DType) -> Self {
        let (name, needs, left) = match right {
            DType::Bf16 if isa.has(Feature::Bf16Dot) => ("dot_bf16", Some(Feature::Bf16Dot), DType::Bf16),
            DType::U8 if isa.has(Feature::ByteDot) => ("dot_int8", Some(Feature::ByteDot), DType::I8),
            DType::U8 => ("dot_int16", None, DType::I16),
            _ => ("fma", None, DType::F32),
        };
        let accumulators = vector::accumulators(isa.registers());
        let mr = accumulators.min(vector::MAX_ROWS);
        Self {
            name,
            needs,
            setup: Setup::None,
            right,
            left,
            left_layout: LeftLayout::Any,
            mr,
            nr: accumulators / mr * PANEL,
            kr: 1,
            max_kc: usize::MAX,
            block_panels: MAX_PANELS,
            row_multiple: 1,
            min_rows: 1,
            code_excess: 128 - isa.byte_dot_bias(),
            flops_per_cycle: 64.0,
        }
    }

    /// The vector kernel that reads rows of `f32` and widens `right`, even where `isa` has dot products of it.
    #[inline]
    pub(crate) fn widening(isa: Isa, right: DType) -> Self {
        Self { right, ..Self::vector(isa, DType::F32) }
    }

    /// The vector kernel that decodes a quantised weight in the registers, for a few rows of `dtype`.
    #[inline]
    pub(crate) fn decoding(isa: Isa, dtype: DType) -> Self {
        let mr = codes::rows(isa.registers());
        let nr = codes::panels(isa.registers(), mr) * PANEL;
        Self { name: "decoding_tiles", mr, nr, ..Self::vector(isa, dtype) }
    }

    /// The vector kernel for a block format. Its steps are superblocks.
    #[inline]
    pub(crate) fn blocks(isa: Isa) -> Self {
        let mr = blocks::tile_rows(isa.registers());
        Self {
            name: "block_dots",
            mr,
            nr: blocks::tile_panels(isa.registers(), mr) * PANEL,
            // MC rows of so many take three eighths of the second-level cache. On Zen 5, 2 to 16 do equally well.
            max_kc: 4,
            flops_per_cycle: 128.0,
            ..Self::vector(isa, DType::U8)
        }
    }

    /// The vector kernel for a few rows and a plain right operand along K. Its columns are not lanes but streams.
    #[inline]
    pub(crate) fn inner_products(isa: Isa, right: DType) -> Self {
        let accumulators = vector::accumulators(isa.registers());
        let mr = dots::rows(accumulators);
        Self { name: "inner_products", mr, nr: dots::columns(accumulators, mr), ..Self::vector(isa, right) }
    }

    /// The fastest kernel for many rows.
    #[inline]
    pub(crate) fn best(isa: Isa, right: DType) -> Self {
        Self::matrix(isa, right).unwrap_or_else(|| Self::vector(isa, right))
    }

    #[inline]
    pub(crate) fn runs_on(&self, isa: Isa) -> bool {
        self.needs.is_none_or(|feature| isa.has(feature))
    }
}
