//! A packed weight as kernels are told of it: its format as data, and the header that it must have.

use opwright_core::gpu::{Launcher, Rows};
use opwright_core::{Layout, Result, View, ensure};
use opwright_simd::FloatKind;

use super::params::{
    BF16_FIELD, BitField, F16_FIELD, F32_FIELD, FP8_CODES, FloatField, HALF_E4M3_FIELD, HALF_E8M0_FIELD,
    HeaderCheck, INT4_CODES, INT8_CODES, IntegerFields, LEVEL_CODES, MOST_SUPERBLOCK_BYTES, PackedFormat,
    PanelLayout, U8_FIELD,
};
use crate::blocks::bits::{LAYOUTS, Piece, STEPS};
use crate::blocks::fields::{Encoding, Field, Meaning, Packing};
use crate::blocks::{BLOCK, BLOCKS, Blocks, Levels, Offsets, SUPERBLOCK};
use crate::format::{self, LINE, PANEL};
use crate::quant::{Affine, Coding, Quant};
use crate::shape::{Form, WeightShape};

/// A 1 in each byte of a word.
const EACH_BYTE: u32 = 0x0101_0101;

impl PackedFormat {
    /// That of channels of `inner` codes.
    pub(super) fn new(coding: Coding, inner: usize) -> Self {
        let mut format = match coding {
            Coding::Affine(coding) => Self::of_affine(coding, inner),
            Coding::Blocks(coding) => Self::of_blocks(coding, inner),
        };
        let layout = &mut format.layout;
        layout.panel_bytes = coding.panel_bytes(inner) as u64;
        layout.superblocks = inner.div_ceil(SUPERBLOCK) as u32;
        layout.last_blocks = last_values(inner).div_ceil(BLOCK) as u32;
        assert!(layout.stage_bytes() <= MOST_SUPERBLOCK_BYTES as usize);
        format
    }

    fn of_blocks(coding: Blocks, inner: usize) -> Self {
        let scheme = coding.scheme();
        let fields = coding.definition.fields;
        let last_blocks = last_values(inner).div_ceil(BLOCK);
        let (table, bias) = match scheme.levels {
            Levels::Less(zero) => (None, zero),
            Levels::Table(levels) => (Some(levels.map(|level| level as u8 ^ 0x80)), 0x80),
        };
        let steps = steps(scheme.bits);
        Self {
            layout: PanelLayout {
                superblock_bytes: coding.superblock_bytes(BLOCKS) as u32,
                codes_at: coding.header_bytes(BLOCKS) as u32,
                last_bytes: coding.superblock_bytes(last_blocks) as u32,
                last_codes_at: coding.header_bytes(last_blocks) as u32,
                block_bytes: coding.code_bytes(1) as u32,
                span_log: (coding.span / BLOCK).ilog2(),
                entry_pitch: (coding.definition.entry_bytes * PANEL) as u32,
                ..PanelLayout::default()
            },
            codes: LEVEL_CODES,
            steps,
            table: bytemuck::cast(table.unwrap_or_default()),
            bias: bias.into(),
            scale: fields.scale.into(),
            factor: fields.factor.map(FloatField::from).unwrap_or_default(),
            offset: fields.offset.map(FloatField::from).unwrap_or_default(),
            shift: fields.shift.map(FloatField::from).unwrap_or_default(),
            integer_scales: (fields.integer_scales)
                .map(|(packing, meaning)| IntegerFields::new(packing, meaning, fields.unit))
                .unwrap_or_default(),
            integer_minima: (fields.integer_minima)
                .map(|packing| IntegerFields::new(packing, Meaning::Unsigned, -1.0))
                .unwrap_or_default(),
            group_log: (BLOCK / scheme.group).ilog2(),
            has_table: table.is_some(),
            has_split_codes: steps.iter().any(|[_, second, _]| second.mask != 0),
            even_first: false,
            has_zero_point: scheme.offsets == Offsets::ZeroPoint,
        }
    }

    fn of_affine(coding: Affine, inner: usize) -> Self {
        let scale_bytes = coding.scale_lines() * LINE;
        let is_grouped = coding.group != 0;
        let (prefix_bytes, gap_bytes) = if is_grouped { (0, scale_bytes) } else { (scale_bytes, 0) };
        let span = if is_grouped { coding.group } else { SUPERBLOCK };
        let bytes =
            |values: usize| values.div_ceil(coding.depth()) * LINE + values.div_ceil(span) * gap_bytes;

        let (encoding, offset_at) = if coding.f32_scales { (F32_FIELD, LINE) } else { (BF16_FIELD, 2) };
        let scale = FloatField { encoding, at: 0, stride: (LINE / PANEL) as u32 };
        let has_zero_point = coding.quant != Quant::Fp8;
        let offset = has_zero_point.then_some(FloatField { at: offset_at as u32, ..scale });
        let format = Self {
            layout: PanelLayout {
                prefix_bytes: prefix_bytes as u32,
                superblock_bytes: bytes(SUPERBLOCK) as u32,
                codes_at: scale_bytes as u32,
                last_bytes: bytes(last_values(inner)) as u32,
                last_codes_at: scale_bytes as u32,
                block_bytes: (BLOCK / coding.depth() * LINE) as u32,
                span_log: (span / BLOCK).ilog2(),
                entry_pitch: bytes(span) as u32,
                gap_bytes: gap_bytes as u32,
                ..PanelLayout::default()
            },
            scale,
            offset: offset.unwrap_or_default(),
            has_zero_point,
            ..Self::default()
        };
        match coding.quant {
            Quant::Int4 => Self { codes: INT4_CODES, ..format },
            Quant::Int8 => Self { codes: INT8_CODES, ..format },
            Quant::Fp8 => Self { codes: FP8_CODES, ..format },
            Quant::W8a8 => {
                Self { codes: LEVEL_CODES, steps: steps(8), bias: 128.0, even_first: true, ..format }
            }
            Quant::W4a8 => unreachable!("it is stored in blocks"),
        }
    }
}

/// The values of k in the last superblock.
fn last_values(inner: usize) -> usize {
    inner - inner.saturating_sub(1) / SUPERBLOCK * SUPERBLOCK
}

impl PanelLayout {
    /// The bytes of a superblock in shared memory.
    pub(super) fn stage_bytes(&self) -> usize {
        (self.prefix_bytes + self.superblock_bytes) as usize
    }
}

fn steps(bits: usize) -> [[BitField; 3]; STEPS] {
    LAYOUTS[bits].map(|pieces| pieces.map(|piece| BitField::of_piece(0, piece)))
}

impl BitField {
    /// Some bits of the word at byte `at` of a channel's entry.
    fn of_word(at: usize, shift: u32, mask: u32) -> Self {
        Self { at: (at * PANEL) as u32, size: size_of::<u32>() as u32, shift, mask }
    }

    /// A piece of codes whose first line is the word at `at`.
    fn of_piece(at: usize, piece: Piece) -> Self {
        Self::of_word(at + piece.line * size_of::<u32>(), piece.shift, piece.mask)
    }
}

impl From<Field> for FloatField {
    fn from(field: Field) -> Self {
        let (encoding, stride) = match field.encoding {
            Encoding::Float(FloatKind::F32) => (F32_FIELD, 4),
            Encoding::Float(FloatKind::F16) => (F16_FIELD, 2),
            Encoding::Float(FloatKind::Bf16) => (BF16_FIELD, 2),
            Encoding::U8 => (U8_FIELD, 1),
            Encoding::HalfE8m0 => (HALF_E8M0_FIELD, 1),
            Encoding::HalfE4m3 => (HALF_E4M3_FIELD, 1),
        };
        Self { encoding, at: (field.at * PANEL) as u32, stride }
    }
}

impl IntegerFields {
    /// Integers that are multiplied by `unit`, a power of two or its negation.
    fn new(packing: Packing, meaning: Meaning, unit: f32) -> Self {
        let (pitch, width) = match packing {
            Packing::Bytes { width, .. } => (8, width),
            Packing::Nibbles { .. } => (8, 4),
            Packing::SixBits { .. } => (8, 6),
            Packing::SixBitRun { .. } => (6, 6),
        };
        let mask = (1 << width) - 1;
        let none = BitField::default();
        let in_bytes = |at, shift| [BitField::of_word(at, shift, mask * EACH_BYTE), none, none];
        let quads = std::array::from_fn(|quad| match packing {
            Packing::Bytes { at, shift, .. } => in_bytes(at + 4 * quad, shift),
            Packing::Nibbles { at } => in_bytes(at + 4 * (quad / 2), 4 * (quad as u32 % 2)),
            Packing::SixBits { at, first_quad } => {
                LAYOUTS[6][first_quad + quad].map(|piece| BitField::of_piece(at, piece))
            }
            Packing::SixBitRun { at } if quad == 0 => [BitField::of_word(at, 0, 0xff_ffff), none, none],
            // The first field's last byte, and above it the second field.
            Packing::SixBitRun { at } => {
                let rest =
                    BitField { size: size_of::<u16>() as u32, ..BitField::of_word(at + 4, 24, 0xff_ff00) };
                [BitField::of_word(at, 24, 0xff), rest, none]
            }
        });
        let half = 1 << (width - 1);
        let (sign_bit, step, base) = match meaning {
            Meaning::Unsigned => (0, 1.0, 0.0),
            Meaning::Signed => (half, 1.0, -(half as f32)),
            Meaning::Odd => (0, 2.0, 1.0),
        };
        Self { quads, pitch, mask, sign_bit, step: step * unit, base: base * unit }
    }
}

/// A weight that an operator has been given, plain or packed.
#[derive(Clone, Copy, Debug)]
pub struct NamedWeight {
    /// The operator's name for it.
    pub argument: &'static str,
    /// All of it.
    pub shape: WeightShape,
}

impl NamedWeight {
    pub(super) fn new(argument: &'static str, layout: &Layout) -> Result<Self> {
        let shape = WeightShape::new(argument, layout)?;
        let fits = shape.coding.is_none() || u32::try_from(shape.inner).is_ok();
        ensure!(fits, Unsupported, argument, "a K below 2^32, for a quantised weight on a GPU", shape);
        Ok(Self { argument, shape })
    }

    /// Panics unless `weight` is this one. Returns the address of its first panel, or of its first row.
    pub(super) fn address(&self, weight: &View) -> u64 {
        let shape = WeightShape::new(self.argument, weight).expect("it has been planned");
        assert!(WeightShape { dtype: self.shape.dtype, ..shape } == self.shape);
        Rows::from(weight).data + if shape.form == Form::Packed { format::HEADER as u64 } else { 0 }
    }

    /// The address of its permutations of K, or 0.
    pub(super) fn order(&self, weight: &View) -> u64 {
        if self.is_permuted() { Rows::from(weight).data + self.shape.permutation_offset() as u64 } else { 0 }
    }

    pub(super) fn is_permuted(&self) -> bool {
        self.shape.blocks().is_some_and(|coding| coding.permuted)
    }

    /// No call waits for the device, so kernels check the header, and report a damaged one as they do a bad index.
    pub(super) fn header(&self, launcher: &Launcher, weight: Option<&View>) -> HeaderCheck {
        const EXPECTED: &str = "the bytes of the header that pack wrote for this shape";
        static REPORTS: [[&str; 2]; 5] = [
            ["weight", EXPECTED],
            ["packed", EXPECTED],
            ["gate_up", EXPECTED],
            ["up", EXPECTED],
            ["down", EXPECTED],
        ];
        let report = REPORTS.iter().find(|[argument, _]| *argument == self.argument);
        let has_header = |weight: &&View| self.shape.form == Form::Packed && !weight.is_empty();
        HeaderCheck {
            found: weight.filter(has_header).map_or(0, |weight| Rows::from(weight).data),
            damage: launcher.report(report.expect("every weight's name is listed")),
            expected: bytemuck::cast(format::header(&self.shape)),
        }
    }
}
