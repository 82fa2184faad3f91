//! Reading part of a weight of any form as floats, sixteen output channels at a time.

use std::ops::Range;

use opwright_core::{DType, Token, with_float};
use opwright_simd::{Float, IntSimd, Ints, LANES, Simd, Span, Vector, dispatch, prefetch};

use super::Weight;
use crate::blocks::scales::minimum_position;
use crate::blocks::{BLOCK, Blocks, Offsets, SUPERBLOCK, Scaling};
use crate::format::{LINE, PANEL};
use crate::micro::blocks::{Expanded, Scales, Superblock};
use crate::micro::{CodeKernels, VectorKernel, load_scales};
use crate::quant::{Affine, Coding, Quant, field_at};
use crate::shape::Form;
use crate::tile::Line;

/// A worker's room for what is read on the way.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct ReaderScratch {
    scales: Scales,
    codes: Expanded,
    /// A panel of a plain 16-bit weight.
    narrow: [Line; SUPERBLOCK / 2],
}

// SAFETY: it is floats alone, with no padding.
unsafe impl bytemuck::Zeroable for ReaderScratch {}
// SAFETY: likewise.
unsafe impl bytemuck::Pod for ReaderScratch {}

impl Weight<'_> {
    /// Asks for what [`Weight::read_panel`] will read of a block format. Those are a few short pieces, far from the next.
    pub(super) fn prefetch_panel(&self, [group, first_channel]: [usize; 2], ks: Range<usize>) {
        let Some(coding) = self.shape().blocks() else { return };
        let start = ks.start - ks.start % SUPERBLOCK;
        let superblock =
            self.address(group, first_channel, 0).wrapping_add(coding.panel_bytes(start / BLOCK));
        let header = coding.header_bytes((self.shape().inner - start).min(SUPERBLOCK).div_ceil(BLOCK));
        let codes = [ks.start, ks.end].map(|k| header + coding.code_bytes((k - start).div_ceil(BLOCK)));
        for byte in (0..header).step_by(LINE).chain((codes[0]..codes[1]).step_by(LINE)) {
            prefetch(superblock.wrapping_add(byte));
        }
    }

    /// Writes a line for each of `ks`, in the order in which they are stored. Its lanes are the output channels from
    /// `first_channel`, which starts a panel. Lanes past the last channel may hold anything, and so may the lines up to
    /// the end of a block.
    ///
    /// Panics unless `ks` start at a block and lie in one superblock, and `to` has whole blocks for them.
    pub(super) fn read_panel(
        &self,
        token: Token,
        [group, first_channel]: [usize; 2],
        ks: Range<usize>,
        scratch: &mut ReaderScratch,
        to: &mut [Line],
    ) {
        let shape = self.shape();
        assert!(self.source().is_none() && first_channel.is_multiple_of(PANEL));
        assert!(ks.start.is_multiple_of(BLOCK) && ks.start % SUPERBLOCK + ks.len() <= SUPERBLOCK);
        assert!(ks.start < ks.end && ks.end <= shape.inner);
        let to = &mut to[..ks.len().next_multiple_of(BLOCK)];
        let steps = ks.start / shape.depth()..ks.end.div_ceil(shape.depth());

        if shape.form != Form::Packed {
            let source = self.matrix(group, first_channel..shape.columns.min(first_channel + PANEL), steps);
            let kernel = VectorKernel::new(token, shape.dtype);
            let panel = if shape.dtype == DType::F32 { &mut *to } else { &mut scratch.narrow[..] };
            // SAFETY: `matrix` keeps within the weight, and either panel has a line for each step.
            unsafe { kernel.pack(&source, panel.as_mut_ptr().cast()) };
            if shape.dtype != DType::F32 {
                widen(token, shape.dtype, Span::from(&scratch.narrow[..ks.len().div_ceil(2)]).cast(), to);
            }
            return;
        }

        // SAFETY: `address` checks that the weight has this panel, and a packed panel is whole.
        let panel = unsafe { Span::from_raw(self.address(group, first_channel, 0), shape.panel_bytes()) };
        match shape.coding {
            None => widen(token, shape.dtype, panel.slice(steps.start * LINE..steps.end * LINE), to),
            Some(Coding::Blocks(coding)) => coding.read_panel(token, panel, shape.inner, ks, scratch, to),
            Some(Coding::Affine(coding)) if coding.quant == Quant::W8a8 => {
                read_unsigned_bytes(token, coding, panel, steps, to);
            }
            Some(Coding::Affine(coding)) => {
                let kernels = CodeKernels::new(token, coding, DType::F32);
                // SAFETY: the panel has these steps, and a block is a whole number of them.
                unsafe { kernels.expand(coding, panel.as_ptr(), steps, to.as_mut_ptr().cast()) };
            }
        }
    }
}

/// Some steps of a panel of floats.
fn widen(token: Token, dtype: DType, steps: Span<u8>, to: &mut [Line]) {
    dispatch!(token, |simd| if dtype == DType::Bf16 {
        for (pairs, to) in steps.cast::<Line>().iter().zip(to.as_chunks_mut().0) {
            let (even, odd) = simd.vector(pairs).unzip_bf16();
            *to = [even.to_array(), odd.to_array()];
        }
    } else {
        with_float!(dtype, T => read_in_order(simd, steps.cast::<T>(), to))
    });
}

#[inline(always)]
fn read_in_order<S: Simd, T: Float>(simd: S, values: Span<T>, to: &mut [Line]) {
    for (at, to) in (0..values.len()).step_by(LANES).zip(to) {
        *to = values.load(simd, at).to_array();
    }
}

/// `w8a8` with a scale for each channel, whose codes are stored with 128 added.
fn read_unsigned_bytes(token: Token, coding: Affine, panel: Span<u8>, steps: Range<usize>, to: &mut [Line]) {
    let lines = panel.cast::<Line>();
    dispatch!(token, |simd| {
        let scale_lines = lines.slice(0..coding.scale_lines());
        // SAFETY: those lines have just been checked.
        let (scale, offset) = unsafe { load_scales(simd, coding, scale_lines.as_ptr().cast()) };
        let offset = offset + simd.splat(128.0);
        for (step, to) in steps.zip(to.as_chunks_mut::<4>().0) {
            let codes = simd.as_ints(simd.vector(lines.get(coding.code_line(step))));
            for (k, to) in to.iter_mut().enumerate() {
                let code = simd.to_floats(codes >> field_at(8, k) & simd.splat_int(0xff));
                *to = (scale * (code - offset)).to_array();
            }
        }
    });
}

impl Blocks {
    fn read_panel(
        &self,
        token: Token,
        panel: Span<u8>,
        inner: usize,
        ks: Range<usize>,
        ReaderScratch { scales, codes, .. }: &mut ReaderScratch,
        to: &mut [Line],
    ) {
        let scheme = self.scheme();
        let kernels = (self.definition.kernels)(token);
        let start = ks.start - ks.start % SUPERBLOCK;
        let superblock = Superblock {
            coding: self,
            bytes: panel.slice(self.panel_bytes(start / BLOCK)..panel.len()),
            blocks: (inner - start).min(SUPERBLOCK).div_ceil(BLOCK),
        };
        kernels.load_scales(&superblock, scales);
        kernels.expand_blocks(
            &superblock,
            (ks.start - start) / BLOCK..(ks.end - start).div_ceil(BLOCK),
            codes,
        );

        let first_group = (ks.start - start) / scheme.group;
        let groups = to.chunks_mut(scheme.group).zip(codes.chunks(scheme.group / 4));
        dispatch!(token, |simd| for (group, (to, lines)) in (first_group..).zip(groups) {
            let (scale, offset) = scales.of_group(simd, scheme.scaling, group);
            let bias = simd.splat(scheme.bias() as f32);
            let (zero, minimum) = match scheme.offsets {
                Offsets::None => (bias, simd.zero()),
                Offsets::Minimum => (bias, offset),
                Offsets::ZeroPoint => (bias + offset, simd.zero()),
            };
            for (to, &line) in to.as_chunks_mut::<4>().0.iter_mut().zip(lines) {
                let bytes = simd.as_ints(simd.vector(line));
                for (k, to) in (0..).zip(to) {
                    let code = simd.to_floats(bytes >> (8 * k) & simd.splat_int(0xff));
                    *to = (code - zero).mul_add(scale, minimum).to_array();
                }
            }
        });
    }
}

impl Scales {
    /// One group's scales and offsets, with both levels multiplied out. That is exact.
    #[inline(always)]
    pub(super) fn of_group<S: IntSimd>(
        &self,
        simd: S,
        scaling: Scaling,
        group: usize,
    ) -> (S::Vector, S::Vector) {
        let scale = simd.vector(self.groups[group]);
        if scaling == Scaling::Floats {
            return (scale, simd.vector(self.offsets.get(group).copied().unwrap_or_default()));
        }
        let position = minimum_position(group);
        let minima = simd.as_ints(simd.vector(self.offsets[position / 2]));
        let minimum =
            if position.is_multiple_of(2) { minima.signed_field(0, 16) } else { minima.signed_field(16, 16) };
        (
            simd.vector(self.super_scale) * simd.to_floats(simd.as_ints(scale).signed_field(0, 16)),
            simd.vector(self.super_minimum) * simd.to_floats(minimum),
        )
    }
}
