//! Codes that lie in someone else's format, decoded block by block into scratch memory.

use std::ops::Range;

use opwright_core::{DType, Token};
use opwright_simd::{Simd, Span, Vector, dispatch};

use super::stored::{Lanes, Stored};
use crate::format::PANEL;
use crate::micro::chunks;
use crate::quant::field_at;
use crate::shape::WeightShape;

/// Values of k that are asked for at a time: a whole number of steps.
const BLOCK: usize = 512;

/// A weight whose elements are `(code + offset) * scale`. A lane is one of at most sixteen `columns`.
///
/// Such a weight has no tensor that could be packed:
///
/// ```
/// # use opwright_core::{Context, DType, Serial, Split, Tensor};
/// # use opwright_gemm::{Source, Stored, Weight, WeightShape, format};
/// # struct Codes;
/// # impl Source for Codes {
/// #     fn codes(&self, _: usize, _: usize, _: usize) -> Stored<'_> { unreachable!() }
/// #     fn scales(&self, _: usize, _: std::ops::Range<usize>, _: usize) -> ([[f32; 16]; 2], usize) { unreachable!() }
/// # }
/// let cpu = Context::new(&Serial)?;
/// let shape = WeightShape::sourced([1, 16, 64], DType::F32, cpu.token().isa());
/// let mut out = Tensor::zeros(DType::U8, format::encode(&shape.packed(None))?.shape())?;
/// let packed = Weight::sourced(shape, &Codes)?.pack(None, &cpu, Split::each(1, 1), &mut out.view_mut());
/// assert_eq!(packed.unwrap_err().argument(), "weight");
/// # Ok::<(), opwright_core::Error>(())
/// ```
pub trait Source: Sync {
    /// The part that has the code of a k and a column, and those of the rest of that panel.
    fn codes(&self, group: usize, k: usize, column: usize) -> Stored<'_>;

    /// The scales and the offsets at a k, and the first k that has others.
    fn scales(&self, group: usize, columns: Range<usize>, k: usize) -> ([[f32; PANEL]; 2], usize);
}

/// Some steps of one panel.
pub(super) struct Panel<'a> {
    pub(super) shape: &'a WeightShape,
    pub(super) group: usize,
    pub(super) columns: Range<usize>,
    pub(super) steps: Range<usize>,
}

impl Panel<'_> {
    /// Writes a line for each step, as a packed weight of this shape would have it.
    pub(super) fn decode(&self, token: Token, source: &dyn Source, to: &mut [[f32; PANEL]]) {
        let depth = self.shape.depth();
        let inner = self.steps.start * depth..self.shape.inner.min(self.steps.end * depth);
        let mut codes = [[0; PANEL]; BLOCK];
        dispatch!(
            token,
            |simd| for (block, lines) in chunks(inner, BLOCK).zip(to.chunks_mut(BLOCK / depth)) {
                let mut done = 0;
                while done < block.len() {
                    let part = source.codes(self.group, block.start + done, self.columns.start);
                    done += part.read(simd, self.columns.len(), &mut codes[done..block.len()]);
                }
                codes[done..done.next_multiple_of(depth)].fill([0; PANEL]);
                match self.shape.quantises_input() {
                    true => interleave(&codes, lines),
                    false => self.dequantise(simd, source, block, &codes, lines),
                }
            }
        );
    }

    #[inline(always)]
    fn dequantise<S: Simd>(
        &self,
        simd: S,
        source: &dyn Source,
        block: Range<usize>,
        codes: &[Lanes],
        lines: &mut [[f32; PANEL]],
    ) {
        let (mut first, mut even) = (block.start, simd.zero());
        while first < block.end {
            let ([scale, offset], end) = source.scales(self.group, self.columns.clone(), first);
            let (scale, offset, end) = (simd.vector(scale), simd.vector(offset), end.min(block.end));
            for k in first - block.start..end - block.start {
                let value = (Span::from(&codes[k][..]).load(simd, 0) + offset) * scale;
                if self.shape.dtype == DType::F32 {
                    lines[k] = value.to_array();
                } else if k % 2 == 0 {
                    even = value;
                } else {
                    lines[k / 2] = S::Vector::zip_bf16(even, value).to_array();
                }
            }
            first = end;
        }
        if self.shape.dtype != DType::F32 && block.len() % 2 == 1 {
            lines[block.len() / 2] = S::Vector::zip_bf16(even, simd.zero()).to_array();
        }
    }
}

/// Lines of `w8a8`.
#[inline(always)]
fn interleave(codes: &[Lanes], lines: &mut [[f32; PANEL]]) {
    for (line, codes) in lines.iter_mut().zip(codes.as_chunks::<4>().0) {
        let mut words = [0x8080_8080u32; PANEL];
        for (k, codes) in codes.iter().enumerate() {
            for (word, &code) in words.iter_mut().zip(codes) {
                *word ^= u32::from(code as u8) << field_at(8, k);
            }
        }
        *line = words.map(f32::from_bits);
    }
}
