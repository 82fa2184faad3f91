//! Writing the scales and codes of one panel where its coding keeps them. A lane is a channel.

use std::ops::Range;

use opwright_core::bf16;
use opwright_simd::{Float, SpanMut};

use crate::blocks::bits::{self, STEPS};
use crate::blocks::{BLOCK, BLOCKS, Blocks, SUPERBLOCK};
use crate::format::{LINE, PANEL};
use crate::quant::{Affine, Coding, Quant, field_at};

#[derive(Clone, Copy)]
pub(super) struct Scales<V> {
    pub(super) scale: V,
    pub(super) offset: V,
}

pub(super) struct PanelWriter<'a> {
    coding: Coding,
    inner: usize,
    to: SpanMut<'a, u8>,
}

impl<'a> PanelWriter<'a> {
    pub(super) fn new(coding: Coding, inner: usize, to: SpanMut<'a, u8>) -> Self {
        // Headers are padded, and an empty K may come with no scale.
        if matches!(coding, Coding::Blocks(_)) || inner == 0 {
            to.clear();
        }
        Self { coding, inner, to }
    }

    /// Writes the scales of the group `ks`, as often as the coding has them there. `shift` is for
    /// [`Entry::Shifted`](crate::blocks::formats::grouped::Entry::Shifted).
    pub(super) fn write_scales(&self, ks: Range<usize>, scales: &Scales<[f32; PANEL]>, shift: u8) {
        match self.coding {
            Coding::Blocks(coding) => ks.step_by(coding.span).for_each(|k| {
                coding.write_entry(self.to, k, &[scales.scale, scales.offset], shift);
            }),
            Coding::Affine(coding) if coding.group == 0 => self.write_scale_lines(coding, 0, scales),
            Coding::Affine(coding) => {
                ks.step_by(coding.group).for_each(|k| self.write_scale_lines(coding, k, scales));
            }
        }
    }

    fn write_scale_lines(&self, coding: Affine, k: usize, Scales { scale, offset }: &Scales<[f32; PANEL]>) {
        let line = coding.scale_line(k / coding.depth());
        if coding.f32_scales {
            for (line, &floats) in (line..line + coding.scale_lines()).zip([scale, offset]) {
                self.to.cast().set(line, floats);
            }
        } else {
            let pair = |lane: usize| [scale[lane], offset[lane]].map(bf16::narrow);
            self.to.cast::<[[bf16; 2]; PANEL]>().set(line, std::array::from_fn(pair));
        }
    }

    /// Turns the scale of FP8 that one channel has at `k` into NaN.
    pub(super) fn spoil_scale(&self, k: usize, lane: usize) {
        let Coding::Affine(coding @ Affine { quant: Quant::Fp8, .. }) = self.coding else {
            unreachable!("only FP8 has a code for NaN")
        };
        self.to.cast().set(coding.scale_line(k / coding.depth()) * PANEL + lane, f32::NAN);
    }

    /// Writes the codes of `ks`, which start a block. `codes` gives those of each k, counted from the first: signed
    /// integers, or the bits of FP8. It must be `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn write_codes(&self, ks: Range<usize>, codes: impl Fn(usize) -> [i32; PANEL]) {
        match self.coding {
            Coding::Affine(coding) if coding.quant == Quant::Fp8 => self.write_fp8(coding, ks, &codes),
            Coding::Affine(coding) => self.write_words(coding, ks, &codes),
            Coding::Blocks(coding) => self.write_blocks(&coding, ks, &codes),
        }
    }

    #[inline(always)]
    fn write_words(&self, coding: Affine, ks: Range<usize>, codes: &impl Fn(usize) -> [i32; PANEL]) {
        let bits = coding.bits();
        let depth = coding.depth();
        for (first, step) in (0..ks.len()).step_by(depth).zip(ks.start / depth..) {
            let mut line = [if coding.quant == Quant::W8a8 { 0x8080_8080u32 } else { 0 }; PANEL];
            for k in 0..depth.min(ks.len() - first) {
                flip_field(&mut line, codes(first + k), bits, field_at(bits, k));
            }
            self.to.cast().set(coding.code_line(step), line);
        }
    }

    #[inline(always)]
    fn write_fp8(&self, coding: Affine, ks: Range<usize>, codes: &impl Fn(usize) -> [i32; PANEL]) {
        let depth = coding.depth();
        for (first, step) in (0..ks.len()).step_by(depth).zip(ks.start / depth..) {
            let mut line = [[0u8; PANEL]; LINE / PANEL];
            for (bytes, k) in line.iter_mut().zip(first..ks.len()) {
                for (byte, code) in bytes.iter_mut().zip(codes(k)) {
                    *byte = code as u8;
                }
            }
            self.to.cast().set(coding.code_line(step), line);
        }
    }

    #[inline(always)]
    fn write_blocks(&self, coding: &Blocks, ks: Range<usize>, codes: &impl Fn(usize) -> [i32; PANEL]) {
        let bits = coding.scheme().bits;
        for first in (0..ks.len()).step_by(BLOCK) {
            let mut lines = [[0; PANEL]; STEPS];
            for step in 0..STEPS {
                // Flipping the highest bit of a signed code adds half of its range.
                let mut words = [0x0101_0101 << (bits - 1); PANEL];
                for (byte, k) in (0..4).zip(first + 4 * step..ks.len()) {
                    flip_field(&mut words, codes(k), bits as u32, 8 * byte);
                }
                bits::encode_step(bits, step, &words, &mut lines);
            }
            let k = ks.start + first;
            let first_block = k / SUPERBLOCK * BLOCKS;
            let header = coding.header_bytes(BLOCKS.min(self.inner.div_ceil(BLOCK) - first_block));
            let start = coding.panel_bytes(first_block) + header + coding.code_bytes(k / BLOCK - first_block);
            for (line, &words) in (start / LINE..).zip(&lines[..bits]) {
                self.to.cast().set(line, words);
            }
        }
    }
}

/// Flips those of `bits` bits from `at` on that each lane's code has set.
#[inline(always)]
fn flip_field(words: &mut [u32; PANEL], codes: [i32; PANEL], bits: u32, at: u32) {
    for (word, code) in words.iter_mut().zip(codes) {
        *word ^= (code as u32 & ((1 << bits) - 1)) << at;
    }
}
